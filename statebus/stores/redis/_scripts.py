"""The Lua scripts. Each runs atomically, and takes the store's two fixed keys and its channel."""

import hashlib
from typing import NamedTuple

from statebus.stores._base import FORMAT_VERSION

# The braces put a session's keys in one cluster slot, so braces in its id are escaped.
_PRELUDE = (
    f"local FORMAT = {FORMAT_VERSION}"
    + """
local call, format_key, recent, channel = redis.call, KEYS[1], KEYS[2], ARGV[1]
local prefix = string.sub(recent, 1, -#'recent' - 1)
local escapes = {['%'] = '%25', ['{'] = '%7B', ['}'] = '%7D'}
local function stem(id) return prefix .. '{' .. string.gsub(id, '[%%{}]', escapes) .. '}:' end
local function label_key(label) return prefix .. 'label:' .. label end
local function words(text) return string.gmatch(text or '', '%S+') end
local function now()
  local time = call('TIME')
  return string.format('%s.%06d', time[1], time[2])
end
local function announce(ids)
  if #ids > 0 then redis.pcall('PUBLISH', channel, table.concat(ids, '\\0')) end
end
local function field(entry, name)
  local fields = entry and entry[2] or {}
  for i = 1, #fields, 2 do
    if fields[i] == name then return fields[i + 1] end
  end
  return ''
end
"""
)

_LISTING = """
local function listing(id)
  local row = call('HMGET', stem(id) .. 'head',
    'log_id', 'seq', 'created_at', 'updated_at', 'metadata', 'tick', 'labels')
  local labels = table.remove(row)
  if not row[1] then return false end
  table.insert(row, 1, id)
  return row, ' ' .. (labels or '') .. ' '
end
"""

_REMOVE = """
local function remove(id)
  local at = stem(id)
  for label in words(call('HGET', at .. 'head', 'labels')) do call('ZREM', label_key(label), id) end
  call('ZREM', recent, id)
  call('UNLINK', at .. 'checkpoint', at .. 'lease')
  return call('UNLINK', at .. 'head', at .. 'log') > 0
end
"""


class Script(NamedTuple):
    text: str
    sha: str


def _script(body: str) -> Script:
    text = _PRELUDE + body
    return Script(text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest())


OPEN = _script("""
if ARGV[2] == '1' and call('EXISTS', format_key) == 0 then call('SET', format_key, FORMAT) end
return call('GET', format_key)
""")

# Redis cannot roll back, so every check comes before the first write. A log that has lost records
# takes no more: its writer sees a conflict, reads, and is told why.
APPEND = _script("""
local results, accepted, ids, i = {}, {}, {}, 2
while i <= #ARGV do
  local a = {id = ARGV[i], at = stem(ARGV[i]), start = i + 1}
  a.log_id, a.expected, a.size, a.commit, a.created_at, a.described, a.labels =
    string.match(ARGV[i + 1], '^(%S*) (%d+) (%d+) (%S+) (%S+) (%d) (.*)$')
  a.expected, a.size = tonumber(a.expected), tonumber(a.size)
  i = i + 2 + a.size + a.described
  if a.described == '1' then a.metadata = ARGV[i - 1] end
  local head = redis.pcall('HMGET', a.at .. 'head', 'log_id', 'seq', 'labels')
  local seq, stored = tonumber(head[2] or 0), false
  if not head.err and (head[1] or a.log_id) == a.log_id
      and redis.pcall('XLEN', a.at .. 'log') == seq then
    if seq == a.expected then
      stored, a.old_labels, a.new = true, head[3], not head[1]
      accepted[#accepted + 1] = a
    else
      local following = string.format('%d-0', a.expected + 1)
      stored = field(call('XRANGE', a.at .. 'log', following, following)[1], 'c') == a.commit
    end
  end
  results[#results + 1] = stored and '1' or '0'
end
if #accepted == 0 then return table.concat(results) end

local tick, time = tonumber(call('ZREVRANGE', recent, 0, 0, 'WITHSCORES')[2] or 0), now()
call('SET', format_key, FORMAT, 'NX')
for _, a in ipairs(accepted) do
  local head, log = a.at .. 'head', a.at .. 'log'
  tick = tick + 1
  if a.new then
    call('UNLINK', log, a.at .. 'checkpoint')
    call('HSET', head, 'log_id', a.log_id, 'created_at', a.created_at)
  end
  for n = 1, a.size do
    call('XADD', log, string.format('%d-0', a.expected + n), 'c', a.commit, 'r', ARGV[a.start + n])
  end
  call('HSET', head, 'seq', a.expected + a.size, 'tick', tick, 'updated_at', time)
  if a.metadata then
    call('HSET', head, 'metadata', a.metadata, 'labels', a.labels)
    for label in words(a.old_labels) do call('ZREM', label_key(label), a.id) end
  end
  for label in words(a.metadata and a.labels or a.old_labels) do
    call('ZADD', label_key(label), tick, a.id)
  end
  call('ZADD', recent, tick, a.id)
  ids[#ids + 1] = a.id
end
announce(ids)
return table.concat(results)
""")

# The records come back as one string, which the client parses far faster than nested arrays.
READ = _script("""
local pages = {}
for i = 2, #ARGV, 3 do
  local at, parts = stem(ARGV[i]), {}
  local head = call('HMGET', at .. 'head', 'log_id', 'seq')
  for n, entry in ipairs(call('XRANGE', at .. 'log', ARGV[i + 1], ARGV[i + 2])) do
    local record = field(entry, 'r')
    parts[n] = struct.pack('>dI4', tonumber(string.match(entry[1], '%d+')), #record) .. record
  end
  local length = call('XLEN', at .. 'log')
  pages[#pages + 1] = {head[1], tonumber(head[2]) or false, length, table.concat(parts)}
end
return pages
""")

FIRST_MISSING = _script("""
local log, seq = stem(ARGV[2]) .. 'log', 1
repeat
  local entries = call('XRANGE', log, seq, '+', 'COUNT', 100)
  for _, entry in ipairs(entries) do
    if entry[1] ~= string.format('%d-0', seq) then return seq end
    seq = seq + 1
  end
until #entries == 0
return seq
""")

HEADS = _script("""
local found = {}
for i = 2, #ARGV do
  local head = redis.pcall('HMGET', stem(ARGV[i]) .. 'head', 'log_id', 'seq')
  found[i - 1] = head[1] and head[2] and (head[1] .. ' ' .. head[2]) or ''
end
return table.concat(found, ',')
""")

READ_CHECKPOINT = _script("return call('GET', stem(ARGV[2]) .. 'checkpoint')")

WRITE_CHECKPOINT = _script("""
local at = stem(ARGV[2])
if call('HGET', at .. 'head', 'log_id') == ARGV[3] then call('SET', at .. 'checkpoint', ARGV[4]) end
""")

LEASE = _script("""
local key = stem(ARGV[2]) .. 'lease'
if (call('GET', key) or ARGV[3]) ~= ARGV[3] then return 0 end
if ARGV[4] == '0' then call('DEL', key) else call('SET', key, ARGV[3], 'PX', ARGV[4]) end
return 1
""")

DESCRIBE = _script(_LISTING + "return (listing(ARGV[2]))")

LIST = _script(
    _LISTING
    + """
local below, limit, index, rows = ARGV[2], tonumber(ARGV[3]), recent, {}
for i = 4, #ARGV do
  local key = label_key(ARGV[i])
  if i == 4 or call('ZCARD', key) < call('ZCARD', index) then index = key end
end
while #rows < limit do
  local some = call('ZREVRANGEBYSCORE', index, '(' .. below, '-inf', 'WITHSCORES', 'LIMIT', 0, 100)
  if #some == 0 then break end
  for n = 1, #some, 2 do
    local row, labels = listing(some[n])
    for i = 4, #ARGV do
      row = row and string.find(labels, ' ' .. ARGV[i] .. ' ', 1, true) and row
    end
    if row then rows[#rows + 1] = row end
    if #rows == limit then break end
  end
  below = some[#some]
end
return rows
"""
)

DELETE = _script(
    _REMOVE
    + """
local existed = remove(ARGV[2])
announce({ARGV[2]})
return existed
"""
)

EXPIRE = _script(
    _REMOVE
    + """
local cutoff, wanted, rank, gone = now() - ARGV[2], tonumber(ARGV[3]), 0, {}
while wanted > 0 do
  local id = call('ZRANGE', recent, rank, rank)[1]
  if not id then break end
  local at = stem(id)
  local free = call('EXISTS', at .. 'lease') == 0
  if free then wanted = wanted - 1 end
  if free and tonumber(call('HGET', at .. 'head', 'updated_at') or 0) <= cutoff then
    remove(id)
    gone[#gone + 1] = id
  else
    rank = rank + 1
  end
end
announce(gone)
return gone
"""
)
