"""What all the Lua scripts share. Each takes the store's two fixed keys and its channel."""

import hashlib
from typing import NamedTuple

from statebus.stores._base import PAGE_BYTES

# The braces put a session's keys in one cluster slot, so braces in its id are escaped.
_PRELUDE = (
    f"local PAGE_BYTES = {PAGE_BYTES}"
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


class Script(NamedTuple):
    text: str
    sha: str


def script(body: str) -> Script:
    text = _PRELUDE + body
    return Script(text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest())
