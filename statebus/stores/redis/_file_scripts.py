"""The Lua scripts that keep files.

Release 1.0 deletes a session and leaves its links. So a settled link names the log that the session
had then. Once that log is gone the link is stale: it gives no access, and when a sweep finds it, it
becomes loose again and goes like any unused upload.
"""

from statebus.stores.redis._lua import script

# A link's value is '' while it is loose, and '-' if it was settled when there was no log.
LINKS = r"""
local links_key = prefix .. 'links'
local function file_key(file) return prefix .. 'file:' .. file end
local function member(id, file) return file .. '\0' .. id end
local function log_of(id) return redis.pcall('HGET', stem(id) .. 'head', 'log_id') end

local function link_state(id, file)
  local value = call('HGET', stem(id) .. 'files', file)
  if not value then return nil end
  if value == '' then return 'loose' end
  return (value == '-' or value == log_of(id)) and 'settled' or 'stale'
end

local function loosen(id, file, since)
  if call('HSET', stem(id) .. 'files', file, '') == 1 then
    call('HINCRBY', file_key(file), 'links', 1)
  end
  call('ZADD', links_key, since, member(id, file))
end

local function link(id, file)
  if link_state(id, file) ~= 'settled' then loosen(id, file, now()) end
end

local function unlink(id, file)
  call('ZREM', links_key, member(id, file))
  if call('HDEL', stem(id) .. 'files', file) == 1
      and call('HINCRBY', file_key(file), 'links', -1) <= 0 then
    call('UNLINK', file_key(file))
  end
end
"""

WRITE_CHUNK = script(
    LINKS
    + """
call('HSETNX', file_key(ARGV[3]), ARGV[4], ARGV[5])
link(ARGV[2], ARGV[3])
"""
)

READ_CHUNK = script(
    LINKS
    + """
if (link_state(ARGV[2], ARGV[3]) or 'stale') == 'stale' then return false end
return call('HGET', file_key(ARGV[3]), ARGV[4])
"""
)

LINK = script(
    LINKS
    + """
local whole = {}
for i = 3, #ARGV do
  if call('HEXISTS', file_key(ARGV[i]), '0') == 1 then
    link(ARGV[2], ARGV[i])
    whole[#whole + 1] = ARGV[i]
  end
end
return whole
"""
)

# Each call also looks at some links by chance, so that every stale one is found in time. A server
# that is full still names its loose links, since removing them makes room.
LOOSE_LINKS = script(
    LINKS
    + """
for _, one in ipairs(call('ZRANDMEMBER', links_key, ARGV[4])) do
  local file, id = string.match(one, '^(%Z*)%z(.*)$')
  if link_state(id, file) == 'stale' then pcall(loosen, id, file, 0) end
end
local cutoff = string.format('%.6f', math.max(0, now() - ARGV[2]))
return call('ZRANGEBYSCORE', links_key, '-inf', cutoff, 'LIMIT', 0, ARGV[3])
"""
)

SETTLE = script(
    LINKS
    + """
local id, cutoff, kept = ARGV[2], math.max(0, now() - ARGV[3]), {}
for file in words(ARGV[4]) do kept[file] = true end
for file in words(ARGV[5]) do
  local since = call('ZSCORE', links_key, member(id, file))
  if since and since ~= 'inf' and tonumber(since) <= cutoff and not kept[file] then
    unlink(id, file)
  end
end
for file in pairs(kept) do
  if link_state(id, file) then
    call('HSET', stem(id) .. 'files', file, log_of(id) or '-')
    call('ZADD', links_key, 'inf', member(id, file))
  else
    call('ZREM', links_key, member(id, file))
  end
end
"""
)
