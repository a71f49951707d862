-- The life of a call. It is queued, delayed (for a retry, or as a sleep), joined (to an identical cached call) or
-- running, and is then settled as done, failed, paused or cancelled.

local DURATION_BOUNDS = { 5, 25, 100, 500, 2500, 10000, 60000, 300000 }

function Calls.fence_of(call) return call.id .. '#' .. call.attempt end

-- This holds for an open call. A task's call has its lane for as long as it is open.
local function is_sleep(call) return not call.lane end

-- The job that runs a started run's body ends with its run, so the run does not count it as open.
function Calls.is_body(call) return call.name == call.run.carrier end

local function task_of(call) return Lanes.shape(call.lane).group.task end

local function count_open(call, change)
  local run, counter = call.run, is_sleep(call) and 'sleeps' or 'open'
  run[counter], changed.runs[run] = run[counter] + change, true
end

local function delay(call, due)
  call.status, call.due, call.waiting_since, changed.calls[call] = 'delayed', due, nil, true
  Timers.set('call', call.id, due)
end

function on_timer.call(id)
  local call = Records.call(id)
  if not call or call.status ~= 'delayed' then return end
  if not is_sleep(call) then return Queue.add(call, true) end
  Calls.settle(call, 'done')
  if call.run.status == 'sleeping' then Runs.wake(call.run) end
end

function Calls.begin_task(call)
  count_open(call, 1)
  Events.log(call.run, 'call', call.name)
  if call.cache then
    Cache.look_up(call)
  else
    Queue.add(call)
  end
end

-- A sleep keeps its deadline when it is cancelled, for a run that is carried on afterwards.
function Calls.begin_sleep(call, milliseconds)
  count_open(call, 1)
  delay(call, call.due or now + milliseconds)
end

-- Have a call that was unwound go on when the first of these sleeps ends, or now if one of them is no longer running.
function Calls.wait_for_sleeps(call, names)
  local first = math.huge
  for name, next_at in string.gmatch(names, '(%S+) *()') do
    spend(0.5)
    local sleep = Records.call(call.run.id .. '-' .. name)
    first = math.min(first, sleep and sleep.status == 'delayed' and sleep.due or now)
    if work_left <= -BUDGET and next_at <= #names then
      Timers.carry_over('sleeps', Calls.fence_of(call) .. ' ' .. string.sub(names, next_at))
      break
    end
  end
  if Calls.is_body(call) then
    -- A sleeping run needs no timer of its own, since any sleep that ends later wakes it.
    if first <= now then Runs.wake(call.run) end
  elseif call.status ~= 'delayed' or first < call.due then
    delay(call, first)
  end
end

function on_timer.sleeps(subject)
  local fence, names = string.match(subject, '^(%S+) (.*)$')
  local call = Records.call_of(fence)
  if call and call.status == 'delayed' and Calls.fence_of(call) == fence then Calls.wait_for_sleeps(call, names) end
end

-- Keep the worker and times of an attempt that will not be the last.
function Calls.archive(call, how, payload)
  local past = { host = call.host, queued = call.queued, started = call.started, ended = call.ended or now, how = how }
  local field = call.name .. ':' .. call.attempt
  redis_call('HSET', key('journal', call.run.id), field, cjson.encode(past), field .. ':outcome', payload or '')
  call.first = call.first or call.started
  call.worker, call.host, call.started, call.ended = nil, nil, nil, nil
end

local function count_outcome(call)
  local task = task_of(call)
  Records.count(task, call.cached and 'cached' or call.status)
  if not call.started then return end
  local took, bucket = now - call.started, 'inf'
  for _, bound in ipairs(DURATION_BOUNDS) do
    if took <= bound then
      bucket = bound
      break
    end
  end
  Records.count(task, bucket)
  if took > 0 then Records.count(task, 'ms', took) end
end

-- Give the call's outcome the next place in its run's order, and send it to the process that waits for it.
function Calls.announce(call, process_id)
  local run = call.run
  run.order = run.order + 1
  call.order, changed.runs[run], changed.calls[call] = run.order, true, true
  Messages.outcome(process_id, call)
end

-- `fault` names a failure that has no exception yet: 'lost', 'unknown', 'purged', 'revoked' or 'corrupt'.
function Calls.settle(call, status, outcome, fault)
  local run = call.run
  if call.status == 'queued' then Queue.remove(call) end
  if call.status == 'delayed' then Timers.clear('call', call.id) end
  call.status, call.fault, call.ended, changed.calls[call] = status, fault, now, true
  if Calls.is_body(call) then
    if status == 'failed' then Runs.finish(run, 'failed', fault or 'revoked') end
    return
  end
  call.outcome = outcome or ''
  count_open(call, -1)
  Calls.announce(call, call.waiter)
  if not is_sleep(call) then
    count_outcome(call)
    -- A result never changes, so its event only points at it.
    Events.log(run, call.cached and 'cached' or fault or status, call.name, status ~= 'done' and outcome)
    if call.cache then Cache.leave_flight(call) end
    call.due = nil
  end
  call.lane, call.costs, call.overrides, call.tenant, call.waiting_since = nil, nil, nil, nil, nil
  call.blocked_by, call.passes = nil, nil
  call.waiter, call.worker, call.retrying, call.stopping = nil, nil, nil, nil
end

-- The attempt failed, and the call gets another after the delay.
function Calls.retry(call, error_payload, milliseconds)
  Calls.archive(call, 'failed', error_payload)
  Records.count(task_of(call), 'retry')
  Events.log(call.run, 'retry', call.name)
  call.failures, call.retrying = (call.failures or 0) + 1, true
  delay(call, now + milliseconds)
end

-- The attempt was unwound because it only waits for these sleeps. The call runs again when the first one ends.
function Calls.suspend(call, sleeps)
  Calls.archive(call, 'slept')
  call.retrying = nil
  Calls.wait_for_sleeps(call, sleeps)
end

-- The attempt ended without an outcome. `how` is 'lost' if its process died, and else 'returned'. With `running`, the
-- number of attempts that the process was running, the death counts against the call.
function Calls.put_back(call, how, running)
  if call.stopping or call.run.over then return Calls.settle(call, 'cancelled') end
  if how == 'lost' then
    Records.count(task_of(call), 'takeover')
    call.losses = (call.losses or 0) + 1
  end
  if running and Blame.count_death(call, running) then
    call.blamed_in = call.run.leg
    return Calls.settle(call, 'failed', nil, 'lost')
  end
  -- A local call lives only in the process that made it. Whoever resumes its caller makes it again.
  if Lanes.shape(call.lane).group.is_local then return Calls.settle(call, 'cancelled') end
  -- It is no younger for having been on a worker, and the age of its queue must show that.
  call.waiting_since = call.waiting_since or call.queued
  Calls.archive(call, how)
  call.retrying = nil
  Queue.add(call, true)
end

-- The same, for the attempt with this fence if it is still the call's current one.
function Calls.put_back_attempt(fence, how, running)
  local call = Records.call_of(fence)
  if call and call.status == 'running' and Calls.fence_of(call) == fence then
    Garbage.isolate(fence, Calls.put_back, call, how, running)
  end
end

-- Settle a call now, whatever it is doing. Its attempt, if it has one, is told and can write nothing more.
function Calls.cancel(call)
  if call.status == 'running' then Messages.stop(call.worker, Calls.fence_of(call), 'cancelled') end
  Calls.settle(call, 'cancelled')
end
