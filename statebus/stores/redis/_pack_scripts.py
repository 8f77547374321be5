"""The Lua scripts that keep packs.

Packs are fields of the session's head, so they go with it even if release 1.0 deletes it. That
release finds the stream of a packed log too short, and so neither reads it nor appends to it.

The head's `packs` field lists the packs in order, and only those count. Each has a random name, so
new ones can be sent ahead of the script that lists them. Whoever makes packs first reads the head's
`version`, which is made up on demand, and which every change to stored records removes.

The set `loose` holds the sessions that have loose records. One that release 1.0 wrote is missing
from it, and has no `packed` field. As with the index of statuses, scripts notice that by looking at
the newest session. Its tick becomes the `unqueued` mark, which the search for work then lowers.
"""

import struct

from statebus.stores.redis._lua import script

#: An item of the `packs` field: the fields of a `Run`, and the pack's name.
LISTED = struct.Struct(">5d")

PACKS = (
    f"local LISTED, LISTED_BYTES = '>ddddd', {LISTED.size}"
    + """
local loose_key, unqueued_key = prefix .. 'loose', prefix .. 'unqueued'
local function pack_field(name) return string.format('pack:%d', name) end

local function listed(packs, n)
  if n * LISTED_BYTES > #packs then return nil end
  return struct.unpack(LISTED, packs, (n - 1) * LISTED_BYTES + 1)
end

-- Returns the list of packs, and the place in it of the first that reaches this seq.
local function find_pack(at, seq)
  local packs = call('HGET', at .. 'head', 'packs') or ''
  local low, high = 1, math.floor(#packs / LISTED_BYTES) + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if select(2, listed(packs, middle)) < seq then low = middle + 1 else high = middle end
  end
  return packs, low
end

-- Returns a packed record's commit if it is the last of its pack, without the writer.
local function packed_commit(at, seq)
  local _, last, _, commit = listed(find_pack(at, seq))
  return last == seq and string.format('.%x', commit) or ''
end

local function is_current(at, version) return call('HGET', at .. 'head', 'version') == version end

-- Takes names and packs from these arguments.
local function put_packs(at, first, last)
  for i = first, last, 2 do call('HSET', at .. 'head', pack_field(ARGV[i]), ARGV[i + 1]) end
end

-- Makes these packs the log's, and drops all others and the loose records that they cover.
local function adopt_packs(at, packs)
  local head, used, packed = at .. 'head', {}, 0
  for n = 1, #packs / LISTED_BYTES do
    local _, last, _, _, name = listed(packs, n)
    used[pack_field(name)], packed = true, last
  end
  call('HSET', head, 'packs', packs, 'packed', string.format('%d', packed))
  call('HDEL', head, 'version')
  for _, name in ipairs(call('HKEYS', head)) do
    if string.sub(name, 1, 5) == 'pack:' and not used[name] then call('HDEL', head, name) end
  end
  if packed == tonumber(call('HGET', head, 'seq')) then
    call('UNLINK', at .. 'log')
  else
    call('XTRIM', at .. 'log', 'MINID', string.format('%d', packed + 1))
  end
end
"""
)

# Returns the sessions that are due, and a cursor to go on from, or nothing at the end.
DUE = script(
    PACKS
    + """
local cutoff, many, cursor, most = now() - ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
local id, mark = unpack(call('ZREVRANGE', recent, 0, 0, 'WITHSCORES'))
local head = id and redis.pcall('HMGET', stem(id) .. 'head', 'seq', 'packed') or {}
if not head[1] or head[2] then mark = call('GET', unqueued_key) end
if mark then
  local ids = call('ZREVRANGEBYSCORE', recent, mark, '-inf', 'LIMIT', 0, most)
  for _, one in ipairs(ids) do
    head = redis.pcall('HMGET', stem(one) .. 'head', 'seq', 'packed')
    if head[1] and not head[2] then
      call('SADD', loose_key, one)
      call('HSET', stem(one) .. 'head', 'packed', 0)
    end
  end
  if #ids == tonumber(most) then
    call('SET', unqueued_key, string.format('%d', call('ZSCORE', recent, ids[#ids]) - 1))
    return {{}, cursor}
  end
  call('DEL', unqueued_key)
end

local due, found = {}, call('SSCAN', loose_key, cursor, 'COUNT', most)
for _, one in ipairs(found[2]) do
  head = redis.pcall('HMGET', stem(one) .. 'head', 'updated_at', 'seq', 'packed')
  local updated_at, seq = tonumber(head[1]), tonumber(head[2])
  if not (updated_at and seq) then
    call('SREM', loose_key, one)
  elseif updated_at <= cutoff or seq - (tonumber(head[3]) or 0) >= many then
    due[#due + 1] = one
  end
end
return {due, found[1] ~= '0' and found[1]}
"""
)

LAYOUT = script("""
local key = stem(ARGV[2]) .. 'head'
local head = call('HMGET', key, 'log_id', 'seq', 'packed', 'version', 'packs')
if not (head[1] and head[2]) then return false end
if not head[4] then call('HSET', key, 'version', ARGV[3]) end
return {head[1], head[2], head[3] or '0', head[4] or ARGV[3], head[5] or ''}
""")

STAGE = script(
    PACKS
    + """
local at = stem(ARGV[2])
if not is_current(at, ARGV[3]) then return 0 end
put_packs(at, 4, #ARGV)
return 1
"""
)

# Packs that were adopted meanwhile must stay, and then the version is gone.
UNSTAGE = script(
    PACKS
    + """
local at = stem(ARGV[2])
if not is_current(at, ARGV[3]) then return end
call('HDEL', at .. 'head', 'version')
for i = 4, #ARGV do call('HDEL', at .. 'head', pack_field(ARGV[i])) end
"""
)

PACK = script(
    PACKS
    + """
local id, at = ARGV[2], stem(ARGV[2])
if not is_current(at, ARGV[3]) then return 0 end
if #ARGV > 5 then
  put_packs(at, 6, #ARGV)
  adopt_packs(at, ARGV[5])
end
if call('HGET', at .. 'head', 'seq') == ARGV[4] then call('SREM', loose_key, id) end
return 1
"""
)
