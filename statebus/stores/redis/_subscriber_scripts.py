"""The Lua scripts that keep subscribers.

A scan goes from the oldest tick to the newest. A session that is written to meanwhile moves to the
end, so the scan still meets it, and a tick stays good as a cursor when the server restarts.

A place names its log. So one whose log went without a removal, because release 1.0 deleted it or
the server evicted it, is never taken for a place in the next log, and becomes a removal when found.
"""

from statebus.stores.redis._lua import script

# A row is the fields of a `Progress`, one to a line, with the session id last.
PLACES = r"""
local names_key, joining_key = prefix .. 'subscribers', prefix .. 'joining'
local function key_of(kind, name) return prefix .. kind .. ':' .. name end
local function row(...) return table.concat({...}, '\n') end
local function head_of(id)
  return unpack(redis.pcall('HMGET', stem(id) .. 'head', 'log_id', 'seq'))
end

-- Returns a page of the ids above a tick, and its last tick if it is full.
local function oldest(tick, count)
  local ids = call('ZRANGEBYSCORE', recent, '(' .. tick, '+inf', 'LIMIT', 0, count)
  return ids, #ids == tonumber(count) and call('ZSCORE', recent, ids[#ids])
end

local function note_removal(name, id, log_id, seq, head, reason)
  call('HDEL', key_of('places', name), id)
  local number = string.format('%d', call('HINCRBY', key_of('subscriber', name), 'removals', 1))
  call('ZADD', key_of('removals', name), number, row(log_id, seq, '', head, reason, number, id))
  call('ZADD', key_of('removed', name), 0, id .. '\0' .. number)
end

-- Returns the seq and the error in this log, and the log and seq of a place that is in another.
local function place(name, id, log_id)
  local stored = call('HGET', key_of('places', name), id)
  if not stored then return '0', '' end
  local its_log, seq, parked = string.match(stored, '^(.-)\n(.-)\n(.*)$')
  if its_log == log_id then return seq, parked end
  return '0', '', its_log, seq
end

local function settled_place(name, id, log_id)
  local seq, parked, lost_log, lost_seq = place(name, id, log_id)
  if lost_log then note_removal(name, id, lost_log, lost_seq, lost_seq, 'deleted') end
  return seq, parked
end
"""

_NAMED = (
    PLACES
    + """
local name = ARGV[2]
local is_added, state = call('SISMEMBER', names_key, name) == 1, key_of('subscriber', name)
local places, removals = key_of('places', name), key_of('removals', name)
local function removal(number) return call('ZRANGEBYSCORE', removals, number, number)[1] end
"""
)

_ROSTER = """
local function roster(name, time)
  local state = call('HMGET', key_of('subscriber', name), 'seen', 'revision')
  local workers = call('ZRANGEBYSCORE', key_of('workers', name), '(' .. time, '+inf')
  return {name, workers, string.format('%.6f', time - (state[1] or time)), state[2] or '0'}
end
"""

# Skipping the past takes a call for each page of sessions, and the last one adds the name. Until
# then `joining` holds the tick that was reached, so that any worker can go on from there.
ADD = script(
    _NAMED
    + """
if is_added then return 1 end
if ARGV[3] == '1' then
  local ids, tick = oldest(call('HGET', joining_key, name) or 0, ARGV[4])
  for _, id in ipairs(ids) do
    local log_id, seq = head_of(id)
    if log_id and seq then call('HSET', places, id, row(log_id, seq, '')) end
  end
  if tick then
    call('HSET', joining_key, name, tick)
    return 0
  end
else
  call('UNLINK', places)
end
call('HSET', state, 'seen', now(), 'revision', 0)
call('HDEL', joining_key, name)
return call('SADD', names_key, name)
"""
)

REMOVE = script(
    _NAMED
    + """
call('UNLINK', state, places, removals, key_of('removed', name), key_of('workers', name))
call('HDEL', joining_key, name)
return call('SREM', names_key, name)
"""
)

ROSTERS = script(
    PLACES
    + _ROSTER
    + """
local time, found = now(), call('SMEMBERS', names_key)
for i, name in ipairs(found) do found[i] = roster(name, time) end
return found
"""
)

# Each call also looks at the next few places, so that every one whose log is gone is found in time.
ATTEND = script(
    _NAMED
    + _ROSTER
    + """
if not is_added then return false end
local time, workers = now(), key_of('workers', name)
local cursor, some = unpack(call('HSCAN', places, call('HGET', state, 'swept') or 0, 'COUNT', 100))
call('HSET', state, 'seen', time, 'swept', cursor)
for i = 1, #some, 2 do settled_place(name, some[i], (head_of(some[i]))) end
call('ZADD', workers, string.format('%.6f', time + ARGV[4]), ARGV[3])
call('ZREMRANGEBYSCORE', workers, '-inf', time)
return roster(name, time)
"""
)

PROGRESS = script(
    _NAMED
    + r"""
if not is_added then return '' end
local rows, removed = {}, key_of('removed', name)
for i = 3, #ARGV do
  local id = ARGV[i]
  local log_id, head = head_of(id)
  local seq, parked = settled_place(name, id, log_id)
  for _, one in ipairs(call('ZRANGEBYLEX', removed, '[' .. id .. '\0', '(' .. id .. '\1')) do
    rows[#rows + 1] = removal(string.sub(one, #id + 2))
  end
  if log_id and head then rows[#rows + 1] = row(log_id, seq, parked, head, '', 0, id) end
end
return table.concat(rows, '\0')
"""
)

BACKLOG = script(
    _NAMED
    + r"""
if not is_added then return {'', false} end
local rows, ids, tick = {}, oldest(ARGV[3], ARGV[4])
for _, id in ipairs(ids) do
  local log_id, head = head_of(id)
  local seq, parked = place(name, id, log_id)
  if log_id and tonumber(seq) < tonumber(head or 0) then
    rows[#rows + 1] = row(log_id, seq, parked, head, '', 0, id)
  end
end
return {table.concat(rows, '\0'), tick}
"""
)

REMOVALS = script(
    _NAMED
    + r"""
local rows = call('ZRANGEBYSCORE', removals, '(' .. ARGV[3], '+inf', 'LIMIT', 0, ARGV[4])
return table.concat(rows, '\0')
"""
)

# A change is a session id, a removal's number or 0, the old place and the new one or ''.
ADVANCE = script(
    _NAMED
    + r"""
local function move(id, old, new)
  local log_id = head_of(id)
  if not log_id or row(log_id, settled_place(name, id, log_id)) ~= old then return '0' end
  if new ~= '' then call('HSET', places, id, new) end
  return '1'
end

local function move_removal(number, old, new)
  local stored = removal(number)
  if not stored or string.sub(stored, 1, #old + 1) ~= old .. '\n' then return '0' end
  call('ZREM', removals, stored)
  if new ~= '' then
    call('ZADD', removals, number, new .. string.sub(stored, #old + 1))
  else
    local id = string.match(stored, '^' .. string.rep('.-\n', 6) .. '(.*)$')
    call('ZREM', key_of('removed', name), id .. '\0' .. number)
  end
  return '1'
end

if not is_added then return string.rep('0', (#ARGV - 3) / 4) end
if ARGV[3] == '1' then call('HINCRBY', state, 'revision', 1) end
local results = {}
for i = 4, #ARGV, 4 do
  local id, number, old, new = unpack(ARGV, i, i + 3)
  results[#results + 1] = number == '0' and move(id, old, new) or move_removal(number, old, new)
end
return table.concat(results)
"""
)
