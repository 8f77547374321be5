"""The Lua scripts that list sessions, and the index of statuses.

Each status, and the unknown one, has a sorted set of its sessions. A head's `status` field is a
stamp: the tick at which the session was put in a set, and that set's status. Release 1.0 knows
nothing of either, so after its append the stamp has an old tick and the status reads as unknown.

Such sessions are found without a search. What release 1.0 wrote last is the newest session, so each
script first looks at that one. If its stamp is out of date, its tick becomes the `unindexed` mark.
A listing uses the sets above the mark. Below it, it goes through all sessions, puts them in their
sets, and lowers the mark. This is also how a store gets its index after an upgrade.
"""

from statebus.stores.redis._lua import script

STATUSES = """
local statuses_key, mark_key = prefix .. 'statuses', prefix .. 'unindexed'
local function status_key(status) return prefix .. 'status:' .. status end

-- Returns the status if the stamp is from this tick, and in any case the status that it names.
local function read_stamp(stamp, tick)
  local its_tick, status = string.match(stamp or '', '^(%d+) (.*)$')
  return its_tick == tick and status, status
end

-- Moves a session to a status's set, and returns its new stamp.
local function index_status(id, tick, stamp, status)
  local _, old = read_stamp(stamp)
  if call('ZADD', status_key(status), tick, id) == 1 then call('SADD', statuses_key, status) end
  if old and old ~= status then call('ZREM', status_key(old), id) end
  return tick .. ' ' .. status
end

local function set_status(id, ...)
  call('HSET', stem(id) .. 'head', 'status', index_status(id, ...))
end

-- Looks in every set, because a damaged session may have lost its stamp.
local function unindex(id)
  for _, status in ipairs(call('SMEMBERS', statuses_key)) do
    call('ZREM', status_key(status), id)
    if call('EXISTS', status_key(status)) == 0 then call('SREM', statuses_key, status) end
  end
end

-- Returns the newest tick, whether that session is in no set, and whether packing has missed it.
local function newest()
  local id, tick = unpack(call('ZREVRANGE', recent, 0, 0, 'WITHSCORES'))
  if not id then return 0, false end
  local head = redis.pcall('HMGET', stem(id) .. 'head', 'status', 'packed')
  return tick, not read_stamp(head[1], tick), not head[2]
end
"""

# The labels that a session must have are the arguments from `first` on.
_LISTING = (
    STATUSES
    + """
local function listing(id, first)
  local row = call('HMGET', stem(id) .. 'head',
    'log_id', 'seq', 'created_at', 'updated_at', 'metadata', 'tick', 'status', 'labels')
  if not row[1] then return false end
  local labels, stamp = ' ' .. (table.remove(row) or '') .. ' ', row[7]
  row[7] = read_stamp(stamp, row[6]) or ''
  table.insert(row, 1, id)
  for i = first, #ARGV do
    if not string.find(labels, ' ' .. ARGV[i] .. ' ', 1, true) then return row, false, stamp end
  end
  return row, true, stamp
end

-- Returns the set of the rarest label, if it holds fewer sessions than this.
local function rarest_label(first, fewest)
  local rarest
  for i = first, #ARGV do
    local size = call('ZCARD', label_key(ARGV[i]))
    if size < fewest then rarest, fewest = label_key(ARGV[i]), size end
  end
  return rarest
end
"""
)

DESCRIBE = script(_LISTING + "return (listing(ARGV[2], 3))")

LIST = script(
    _LISTING
    + """
local below, limit, rows = ARGV[2], tonumber(ARGV[3]), {}
local index = rarest_label(4, math.huge) or recent
while #rows < limit do
  local some = call('ZREVRANGEBYSCORE', index, '(' .. below, '-inf', 'WITHSCORES', 'LIMIT', 0, 100)
  if #some == 0 then break end
  for n = 1, #some, 2 do
    local row, has_labels = listing(some[n], 4)
    if has_labels then rows[#rows + 1] = row end
    if #rows == limit then break end
  end
  below = some[#some]
end
return rows
"""
)

# Looks at up to `most` sessions. Returns the rows, and the tick to go on below, or 1 at the end.
LIST_BY_STATUS = script(
    _LISTING
    + """
local wanted, below, limit, most = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local top, is_unindexed = newest()
local mark = tonumber(is_unindexed and top or call('GET', mark_key) or 0)
local function text(tick) return string.format('%d', tick) end

local sets, floor = {status_key(wanted), status_key('')}, mark
local label = rarest_label(7,
  call('ZCARD', sets[1]) + call('ZCARD', sets[2]) + call('ZCOUNT', recent, 0, text(mark)))
local by_status = not label and below > mark + 1
if not by_status then sets, floor = {label or recent}, 0 end
-- A server that is full, or a user who may only read, still gets its listing.
local may_write = ARGV[6] == '1'
local indexing = may_write and not label and mark > 0 and below == mark + 1
  and redis.pcall('SET', mark_key, text(mark)).ok

local found = {}
for _, set in ipairs(sets) do
  local some = call('ZREVRANGEBYSCORE', set, '(' .. text(below), '(' .. text(floor),
    'WITHSCORES', 'LIMIT', 0, most)
  for n = 1, #some, 2 do found[#found + 1] = {some[n], tonumber(some[n + 1]), set} end
end
table.sort(found, function(a, b) return a[2] > b[2] end)

local rows = {}
below = floor + 1
for n, one in ipairs(found) do
  local id, tick, set = unpack(one)
  local row, has_labels, stamp = listing(id, 7)
  local status = row and row[8]
  if by_status and not (row and tonumber(row[7]) == tick and status_key(status) == set) then
    if may_write then redis.pcall('ZREM', set, id) end  -- Release 1.0 has moved or deleted it.
  elseif row then
    if indexing then set_status(id, row[7], stamp, status) end
    if has_labels and (status == wanted or status == '') then rows[#rows + 1] = row end
  end
  if n == most or #rows == limit then
    below = tick
    break
  end
end
if indexing and below > 1 then call('SET', mark_key, text(below - 1)) end
if indexing and below == 1 then call('DEL', mark_key) end
return {rows, below}
"""
)

RECORD_STATUS = script(
    STATUSES
    + """
local top, is_unindexed = newest()
if is_unindexed then call('SET', mark_key, top) end
for i = 2, #ARGV, 4 do
  local id, log_id, seq, status = unpack(ARGV, i, i + 3)
  local head = redis.pcall('HMGET', stem(id) .. 'head', 'log_id', 'seq', 'tick', 'status')
  if head[1] == log_id and head[2] == seq and (read_stamp(head[4], head[3]) or '') == '' then
    set_status(id, head[3], head[4], status)
  end
end
"""
)
