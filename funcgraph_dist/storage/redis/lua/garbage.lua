-- Entries that make no sense. They are kept for a person to look at, and never stop other work.

function Garbage.set_aside(entry)
  redis_call('LPUSH', key('garbage'), entry)
  redis_call('LTRIM', key('garbage'), 0, 99)
  redis_call('EXPIRE', key('garbage'), 86400)
end

-- Work on one entry that may be corrupt. Returns whether that worked, and then what the action did.
function Garbage.isolate(entry, action, ...)
  local worked, result = pcall(action, ...)
  if not worked then Garbage.set_aside(entry .. ': ' .. tostring(type(result) == 'table' and result.err or result)) end
  return worked, worked and result
end
