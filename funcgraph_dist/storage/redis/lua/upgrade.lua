-- Bringing what an older release stored up to this format. The first process of this release to connect does it.

-- An older process would misread the new records, so it has to be gone first.
local function live_older_processes()
  local clock = redis_call('HMGET', key('clock'), 'lease', 'real')
  local lease_now = (tonumber(clock[1]) or 0) + now - (tonumber(clock[2]) or now)
  local names = {}
  for _, id in ipairs(redis_call('ZRANGEBYSCORE', key('leases'), lease_now, '+inf', 'LIMIT', 0, 10)) do
    local process = get_process(id)
    names[#names + 1] = process and process.worker and process.name or 'a coordinator'
  end
  return names
end

local function upgrade_from_format_1()
  -- A process of format 1 that was only frozen reads this key as a hash before it writes anything, and so now fails.
  if redis_call('EXISTS', key('clock')) == 1 then redis_call('RENAME', key('clock'), key('lease_clock')) end
  redis_call('SET', key('clock'), 'This namespace has been upgraded.')
  for _, id in ipairs(redis_call('HKEYS', key('processes'))) do
    local process = get_process(id)
    if process then
      process.stopping = true
      reap(process)
    end
  end
  set_timer('abandoned', '0', now)
end

-- Format 1 kept the context of an abandoned run for ever.
function timer_actions.abandoned(offset)
  local ids = redis_call('ZRANGE', key('index', 'abandoned:'), offset, offset + 199)
  for _, id in ipairs(ids) do
    local run = get_run(id)
    if run then abandon_run(run) end
  end
  if #ids == 200 then set_timer('abandoned', tostring(offset + 200), now) end
end

-- If the upgrade has to wait, this changes nothing and returns the names of the processes that it waits for.
local function upgrade_format()
  local stored = tonumber(redis_call('GET', key('format')))
  if stored == 1 then
    local names = live_older_processes()
    if #names > 0 then return table.concat(names, ', ') end
    upgrade_from_format_1()
  end
  if (stored or 0) < FORMAT then redis_call('SET', key('format'), FORMAT) end
end
