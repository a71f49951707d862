-- Leases, and what happens to the work of a process that is gone.

-- A coordinator renews from a thread, which a body that holds the GIL can starve, so it gets longer than a worker.
local COORDINATOR_GRACE, SPACE_GRACE = 2, 7

-- The lease clock follows Redis's, but a stretch in which nobody ticked counts for less than a third of a lease.
-- So after an outage, however long, everyone has time to renew.
local function lease_clock()
  local clock = redis_call('HMGET', key('lease_clock'), 'lease', 'real')
  local value = (tonumber(clock[1]) or 0) + math.max(0, math.min(now - (tonumber(clock[2]) or now), math.floor(me.lease * 0.3)))
  redis_call('HSET', key('lease_clock'), 'lease', value, 'real', now)
  return value
end

local function renew(process)
  local clock = lease_clock()
  redis_call('ZADD', key('leases'), clock + process.lease, process.id)
  if process.quiet then process.quiet, process.freed, changed_processes[process] = nil, true, true end
  return clock
end

local function has_lapsed(process_id)
  return (tonumber(redis_call('ZSCORE', key('leases'), process_id)) or 0) <= lease_clock()
end

local function leave_pool(process, pool)
  redis_call('ZREM', key('free', pool), process.id)
  redis_call('SREM', key('serving', string.match(pool, ':(.*)')), process.id)
  process.pools[pool], changed_processes[process] = nil, true
end

-- Free the seat of an attempt that will report nothing, and queue its call again. For a death, `running` is how many
-- attempts the process was running. It counts against none that was waiting, nor if the worker had been told to stop.
local function take_back(process, fence, running)
  local is_suspect = release(process, fence) and process.worker and not process.stopping
  local call = get_call(string.match(fence, '^[^#]*'))
  if call and call.status == 'running' and fence_of(call) == fence then
    isolate(fence, put_back, call, running and 'lost' or 'returned', is_suspect and running)
  end
end

function timer_actions.sweep(process_id)
  if get_process(process_id) then return end
  for _, space in ipairs(redis_call('SMEMBERS', key('spaces', process_id))) do timer_actions.space(space) end
  redis_call('DEL', key('spaces', process_id))
  redis_call('EXPIRE', key('reply', process_id), 86400) -- it may only be cut off, and yet send its batch again
end

local function reap(process)
  local id = process.id
  local running = count_running(process)
  for _, fence in ipairs(redis_call('HKEYS', key('held', id))) do take_back(process, fence, running) end
  for pool, kind in pairs(process.pools) do
    leave_pool(process, pool)
    if string.sub(kind, 1, 5) == 'local' then
      for _, text in ipairs(redis_call('ZRANGE', key('lanes', pool), 0, -1)) do
        for _, call_id in ipairs(redis_call('ZRANGE', key('lane', text), 0, -1)) do
          local call = get_call(call_id)
          if call then settle(call, 'cancelled') end
        end
      end
      redis_call('HDEL', key('pools'), pool)
    end
  end
  for _, run_id in ipairs(redis_call('SMEMBERS', key('owns', id))) do
    local run = get_run(run_id)
    if run and run.thread then abandon_run(run) elseif run then cancel_run(run) end
  end
  redis_call('UNLINK', key('inbox', id), key('held', id), key('knows', id), key('owns', id))
  redis_call('HDEL', key('processes'), id)
  redis_call('ZREM', key('leases'), id)
  processes[id], changed_processes[process] = false, nil
  set_timer('sweep', id, now + SPACE_GRACE * process.lease)
end

local function reap_lapsed(clock)
  local late = redis_call('ZRANGEBYSCORE', key('leases'), '-inf', clock + math.floor(me.lease * 0.4), 'WITHSCORES')
  for at = 1, #late, 2 do
    local process, left = get_process(late[at]), late[at + 1] - clock
    if not process then
      redis_call('ZREM', key('leases'), late[at])
    elseif left <= (process.worker and 0 or -COORDINATOR_GRACE * process.lease) then
      reap(process)
    elseif process.worker and left <= process.lease * 0.4 then
      process.quiet, changed_processes[process] = true, true -- probably gone: give it nothing new
    end
  end
end

local function is_stray(lane)
  local served = false
  for _, id in ipairs(redis_call('SMEMBERS', key('serving', lane.queue))) do
    if knows(id, lane.task) then return false end
    local process = get_process(id)
    served = served or process and not process.quiet
  end
  return served
end

-- Fail the calls of tasks that the queue's workers have not known for half a lease, which lets a deploy roll.
local function fail_strays(clock)
  if clock < (tonumber(redis_call('HGET', key('lease_clock'), 'survey')) or 0) then return end
  redis_call('HSET', key('lease_clock'), 'survey', clock + math.min(500, math.floor(me.lease / 10)))
  local strays = {}
  for _, pool in ipairs(redis_call('HKEYS', key('pools'))) do
    for _, text in ipairs(redis_call('ZRANGE', key('lanes', pool), 0, 49)) do
      local readable, lane = pcall(get_lane, text)
      if readable and not lane.private and is_stray(lane) then
        strays[text] = tonumber(redis_call('HGET', key('strays'), text)) or clock
        if clock - strays[text] >= me.lease / 2 then fail_lane(lane, 'unknown') end
      end
    end
  end
  redis_call('DEL', key('strays'))
  for text, since in pairs(strays) do redis_call('HSET', key('strays'), text, since) end
end
