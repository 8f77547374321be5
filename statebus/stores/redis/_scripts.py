"""The Lua scripts for logs, leases and deletion. Each runs atomically."""

from statebus.stores.redis._file_scripts import LINKS
from statebus.stores.redis._listing_scripts import STATUSES
from statebus.stores.redis._lua import script
from statebus.stores.redis._pack_scripts import PACKS
from statebus.stores.redis._subscriber_scripts import PLACES

# Looking at a stream entry copies its record, which may be large. So a head repeats the seq and the
# commit of the last record in `last`. Release 1.0 appends without updating it: the seq shows that.
_COMMITS = (
    PACKS
    + """
local function commit_at(at, seq, last, packed)
  if last then
    local last_seq, commit = string.match(last, '^(%d+) (.*)$')
    if tonumber(last_seq) == seq then return commit end
  end
  if seq <= packed then return packed_commit(at, seq) end
  local id = string.format('%d-0', seq)
  local entry = call('XRANGE', at .. 'log', id, id)[1]
  return field(entry, 'c'), #field(entry, 'r')
end
"""
)

# A full server refuses a script whose first write takes memory, so the removals are noted last.
_REMOVE = (
    PLACES
    + STATUSES
    + LINKS
    + """
local names, joining = call('SMEMBERS', names_key), call('HKEYS', joining_key)
local function remove(id, reason)
  local at = stem(id)
  local head = call('HMGET', at .. 'head', 'labels', 'log_id', 'seq')
  for label in words(head[1]) do call('ZREM', label_key(label), id) end
  call('ZREM', recent, id)
  call('SREM', prefix .. 'loose', id)
  unindex(id)
  for _, file in ipairs(call('HKEYS', at .. 'files')) do unlink(id, file) end
  call('UNLINK', at .. 'checkpoint', at .. 'lease')
  local existed = call('UNLINK', at .. 'head', at .. 'log') > 0
  for _, name in ipairs(joining) do call('HDEL', key_of('places', name), id) end
  for _, name in ipairs(names) do
    local seq = settled_place(name, id, head[2])
    if head[2] then note_removal(name, id, head[2], seq, head[3] or seq, reason) end
  end
  return existed
end
"""
)

FORMAT = script("return call('GET', format_key)")

#: The steps from format 1 to format 2, in order. A script that fails is not undone, so a step must
#: be safe to repeat, and the version is set last. A head gains its new fields as it is written to.
_TO_FORMAT_2 = ("call('SET', format_key, 2)",)

# A missing store is an empty one of format 1.
UPGRADE = script(
    "\n".join(("if (call('GET', format_key) or '1') == '1' then", *_TO_FORMAT_2, "end"))
)

# Adds one part of a large first commit to a stream that no reader knows of. A part that is
# repeated, or that follows a lost one, is left out. `APPEND` checks that the stream is whole.
STAGE = script("""
local staged, commit, before = stem(ARGV[2]) .. 'staged:' .. ARGV[3], ARGV[4], tonumber(ARGV[5])
if call('XLEN', staged) ~= before then return end
for n = 1, #ARGV - 6 do
  call('XADD', staged, string.format('%d-0', before + n), 'c', commit, 'r', ARGV[6 + n])
end
call('PEXPIRE', staged, ARGV[6])
""")

UNSTAGE = script("call('UNLINK', stem(ARGV[2]) .. 'staged:' .. ARGV[3])")

# Redis cannot roll back, so every check comes before the first write. A log that has lost records
# takes no more: its writer sees a conflict, reads, and is told why. The result has a character for
# each append: 1 if it is stored, 0 for a conflict, ? if it is to be repeated, and p if only a pack
# can tell a repeat from a conflict. One that is `judged` was looked up there, and is no repeat.
# The appends start at argument `i`. `before_storing`, if there is one, is called for each that is
# accepted, and says whether to store it quietly.
_APPEND = (
    STATUSES
    + """
local format, judged, time = tonumber(ARGV[2]), ARGV[3] == '1', now()
local results, accepted, reserving, unused, ids, scores = {}, {}, {}, {}, {}, {}

local function judge(a)
  local head = redis.pcall('HMGET', a.at .. 'head',
    'log_id', 'seq', 'labels', 'last', 'reserved', 'status', 'packed', 'tick', 'updated_at')
  local seq, packed = tonumber(head[2] or 0), tonumber(head[7]) or 0
  if head.err or (head[1] or a.log_id) ~= a.log_id or seq < a.expected
      or redis.pcall('XLEN', a.at .. 'log') ~= seq - packed then
    return '0'
  end
  local holder, till
  if head[5] then holder, till = string.match(head[5], '^(%x+) (%S+)$') end
  local reserved = holder and tonumber(till) > tonumber(time)
  if seq > a.expected then
    if a.expected < packed and not judged then return 'p' end
    if commit_at(a.at, a.expected + 1, head[4], packed) == a.commit then return '1' end
    if format > 1 and tonumber(a.reserve) > 0 and not reserved then
      reserving[#reserving + 1] = a
    end
    return '0'
  end
  if a.before ~= '-' and seq > 0
      and string.sub(commit_at(a.at, seq, head[4], packed), -#a.before) ~= a.before then
    return '0'
  end
  if reserved and holder ~= string.match(a.commit, '^%x+') then return '?' end
  if a.staged and call('XLEN', a.staged) ~= a.size then return '?' end
  a.old_labels, a.new, a.holder, a.stamp = head[3], not head[1], holder, head[6]
  a.packed, a.tick, a.time = head[7] and packed, head[8], head[9]
  accepted[#accepted + 1] = a
  return '1'
end

while i <= #ARGV do
  local log_id, expected, size, token, commit, before, reserve, created_at, status, described,
    labels = string.match(ARGV[i + 1],
      '^(%S*) (%d+) (%d+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S*) (%d) (.*)$')
  local a = {id = ARGV[i], at = stem(ARGV[i]), start = i + 1, log_id = log_id, commit = commit,
    expected = tonumber(expected), size = tonumber(size), before = before, reserve = reserve,
    created_at = created_at, status = status, labels = labels, old_labels = false, new = false}
  if token ~= '-' then a.staged = a.at .. 'staged:' .. token end
  i = i + 2 + (a.staged and 0 or a.size) + described
  if described == '1' then a.metadata = ARGV[i - 1] end
  results[#results + 1] = judge(a)
  if a.staged and accepted[#accepted] ~= a then unused[#unused + 1] = a.staged end
end
for _, a in ipairs(reserving) do
  local writer = string.match(a.commit, '^%x+')
  call('HSET', a.at .. 'head', 'reserved', string.format('%s %.6f', writer, time + a.reserve))
end
for _, staged in ipairs(unused) do call('UNLINK', staged) end
if #accepted == 0 then return table.concat(results) end

local tick, is_unindexed, is_unqueued = newest()
call('SET', format_key, format, 'NX')
if format > 1 and is_unindexed then call('SET', mark_key, tick) end
if format > 1 and is_unqueued then call('SET', unqueued_key, tick) end
for _, a in ipairs(accepted) do
  local head, log, seq = a.at .. 'head', a.at .. 'log', a.expected + a.size
  tick = tick + 1
  local seq_text, tick_text = string.format('%d', seq), string.format('%d', tick)
  if before_storing and before_storing(a) then tick_text, time = a.tick, a.time end
  if a.packed == a.expected or (format > 1 and not a.packed) then
    call('SADD', loose_key, a.id)
    call('HSETNX', head, 'packed', 0)
  end
  if a.new then
    call('UNLINK', log, a.at .. 'checkpoint')
    call('HSET', head, 'log_id', a.log_id, 'created_at', a.created_at)
  end
  if a.staged then
    call('RENAME', a.staged, log)
    call('PERSIST', log)
  end
  for n = 1, a.staged and 0 or a.size do
    call('XADD', log, string.format('%d-0', a.expected + n), 'c', a.commit, 'r', ARGV[a.start + n])
  end
  if format > 1 and a.size > 0 then
    call('HSET', head, 'seq', seq_text, 'tick', tick_text, 'updated_at', time,
      'last', seq_text .. ' ' .. a.commit,
      'status', index_status(a.id, tick_text, a.stamp, a.status))
  else
    call('HSET', head, 'seq', seq_text, 'tick', tick_text, 'updated_at', time)
  end
  if a.holder then call('HSET', head, 'reserved', '') end
  if a.metadata then
    call('HSET', head, 'metadata', a.metadata, 'labels', a.labels)
    for label in words(a.old_labels) do call('ZREM', label_key(label), a.id) end
  end
  local labels = a.metadata and a.labels or a.old_labels
  if labels then
    for label in words(labels) do call('ZADD', label_key(label), tick_text, a.id) end
  end
  ids[#ids + 1] = a.id
  scores[2 * #ids - 1], scores[2 * #ids] = tick_text, a.id
end
for first = 1, #scores, 2000 do  -- Lua passes only a few thousand arguments at once.
  call('ZADD', recent, unpack(scores, first, math.min(first + 1999, #scores)))
end
announce(ids)
return table.concat(results)
"""
)

APPEND = script(_COMMITS + "local i, before_storing = 4, nil" + _APPEND)

# A stream's entries cannot be changed, and trimming leaves their bytes in it. So new records come
# in packs that hold the whole log, and the stream starts again. The result is s if they are stale.
REWRITE = script(
    _COMMITS
    + LINKS
    + """
local version, packs, files, quiet, count = unpack(ARGV, 4, 8)
local i = 9 + 2 * count
local log_id, expected = string.match(ARGV[i + 1], '^(%S*) (%d+)')
local found = call('HMGET', stem(ARGV[i]) .. 'head', 'log_id', 'seq', 'version')
if not found[1] then return '0' end
if found[1] == log_id and found[2] == expected and found[3] ~= version then return 's' end

local function before_storing(a)
  if packs ~= '' then
    put_packs(a.at, 9, 8 + 2 * count)
    adopt_packs(a.at, packs)
    a.packed = a.expected
  end
  for file in words(files) do unlink(a.id, file) end
  return quiet == '1'
end
"""
    + _APPEND
)

# Small records come as one string,
# which the client parses far faster than an array, and large ones in pieces, which Lua is slow to
# join. A record's size is unknown until it has been copied, so they are taken a few at a time, and
# fewer when the last ones were large.
_RECORDS = """
local function records(log, low, high, with_commits)
  local parts, size, count, last = {}, 0, 4, nil
  while low <= high do
    local entries = call('XRANGE', log, string.format('%d', low), string.format('%d', high),
      'COUNT', string.format('%d', count))
    local largest = 1
    for _, entry in ipairs(entries) do
      local record, seq = field(entry, 'r'), tonumber(string.match(entry[1], '%d+'))
      parts[#parts + 1] = struct.pack('>dI4', seq, #record)
      if with_commits then
        local commit = field(entry, 'c')
        parts[#parts] = parts[#parts] .. struct.pack('>I4', #commit) .. commit
      end
      parts[#parts + 1] = record
      size, low, last = size + #record, seq + 1, entry
      if #record > largest then largest = #record end
      if size >= PAGE_BYTES then break end
    end
    if size >= PAGE_BYTES or #entries < count then break end
    count = math.min(count * 4, 32, math.ceil((PAGE_BYTES - size) / largest))
  end
  return size > 16384 * #parts and parts or table.concat(parts), size, field(last, 'c')
end
"""

# A stream that has lost records, or is no stream, gives none.
READ_LOOSE = script(
    _RECORDS
    + """
local at = stem(ARGV[2])
local head = call('HMGET', at .. 'head', 'seq', 'packed')
if redis.pcall('XLEN', at .. 'log') ~= (head[1] or 0) - (head[2] or 0) then return '' end
return (records(at .. 'log', tonumber(ARGV[3]), tonumber(ARGV[4]), true))
"""
)

# A page is three items: a line about its head, its loose records, and its packs. Those come whole,
# each after its first seq and its last. Ranges are answered in turn until they make a full page.
READ = script(
    _COMMITS
    + _RECORDS
    + """
local function packs_between(at, low, high)
  local found, sure, size, packs, n = {}, 0, 0, find_pack(at, low)
  while sure < PAGE_BYTES do
    local first, last, bytes, _, name = listed(packs, n)
    if not first or first > high then break end
    found[#found + 1] = {first, last, call('HGET', at .. 'head', pack_field(name)) or ''}
    n, size, sure = n + 1, size + bytes, sure + (first >= low and bytes or 0)
  end
  return found, size
end

local may_write, pages, total = ARGV[2] == '1', {}, 0
for i = 3, #ARGV, 3 do
  local at, low, high = stem(ARGV[i]), tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2])
  local head = call('HMGET', at .. 'head', 'log_id', 'seq', 'last', 'packed')
  local seq, packed = tonumber(head[2]), tonumber(head[4]) or 0
  local length = packed + call('XLEN', at .. 'log')
  local loose, size, last = records(at .. 'log', low, math.min(high, seq or 0))
  local before, copied, packs, more = '', nil, 0, 0
  if low <= packed then packs, more = packs_between(at, low, high) end
  if low > 1 and seq and low - 1 <= seq then
    before, copied = commit_at(at, low - 1, head[3], packed)
  end
  -- Release 1.0 wrote a large last record. Spare the next reader that is up to date its copy.
  if may_write and low - 1 == seq and (copied or 0) > 16384 then
    redis.pcall('HSET', at .. 'head', 'last', head[2] .. ' ' .. before)
  end
  pages[#pages + 1] = table.concat(
    {head[1] or '-', seq and head[2] or '-', string.format('%d', length), before, last}, ' ')
  pages[#pages + 1] = loose
  pages[#pages + 1] = packs
  total = total + size + more
  if total >= PAGE_BYTES then break end
end
return pages
"""
)

FIRST_MISSING = script("""
local at = stem(ARGV[2])
local log, seq = at .. 'log', (tonumber(call('HGET', at .. 'head', 'packed')) or 0) + 1
repeat
  local entries = call('XRANGE', log, seq, '+', 'COUNT', 100)
  for _, entry in ipairs(entries) do
    if entry[1] ~= string.format('%d-0', seq) then return seq end
    seq = seq + 1
  end
until #entries == 0
return seq
""")

HEADS = script("""
local found = {}
for i = 2, #ARGV do
  local head = redis.pcall('HMGET', stem(ARGV[i]) .. 'head', 'log_id', 'seq')
  found[i - 1] = head[1] and head[2] and (head[1] .. ' ' .. head[2]) or ''
end
return table.concat(found, ',')
""")

READ_CHECKPOINT = script("return call('GET', stem(ARGV[2]) .. 'checkpoint')")

WRITE_CHECKPOINT = script("""
local at = stem(ARGV[2])
if call('HGET', at .. 'head', 'log_id') == ARGV[3] then call('SET', at .. 'checkpoint', ARGV[4]) end
""")

CLAIM = script("""
local function claim(key, owner, millis)
  if (call('GET', key) or owner) ~= owner then return 0 end
  if millis == '0' then call('DEL', key) else call('SET', key, owner, 'PX', millis) end
  return 1
end
local granted = {}
for i = 2, #ARGV, 3 do
  granted[#granted + 1] = claim(stem(ARGV[i]) .. 'lease', ARGV[i + 1], ARGV[i + 2])
end
return granted
""")

LEASED = script("""
local found = {}
for i = 2, #ARGV do
  if call('EXISTS', stem(ARGV[i]) .. 'lease') == 1 then found[#found + 1] = ARGV[i] end
end
return found
""")

DELETE = script(
    _REMOVE
    + """
local existed = remove(ARGV[2], 'deleted')
announce({ARGV[2]})
return existed
"""
)

# Sessions that are leased, or spared for a subscriber, are passed over. After a page of those the
# script stops, and returns the tick to go on from.
EXPIRE = script(
    _REMOVE
    + """
local cutoff, grace, wanted, gone = now() - ARGV[2], ARGV[3], tonumber(ARGV[4]), {}
local function is_awaited(id, head)
  for _, name in ipairs(names) do
    if tonumber((place(name, id, head[2]))) < tonumber(head[3] or 0) then return true end
  end
end

local ids, tick = oldest(ARGV[5], ARGV[6])
for _, id in ipairs(ids) do
  if wanted <= 0 then break end
  local head = call('HMGET', stem(id) .. 'head', 'updated_at', 'log_id', 'seq')
  local updated_at = tonumber(head[1] or 0)
  if call('EXISTS', stem(id) .. 'lease') == 0 then
    if updated_at > cutoff then
      wanted = wanted - 1
    elseif updated_at <= cutoff - grace or not is_awaited(id, head) then
      remove(id, 'expired')
      gone[#gone + 1], wanted = id, wanted - 1
    end
  end
end
announce(gone)
return {gone, wanted, tick}
"""
)
