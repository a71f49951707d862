-- The life of a call: queued, delayed (a retry or a sleep), joined (to an identical cached call) or running, and then
-- settled as done, failed, paused or cancelled. A call without a lane is a sleep.

local OPEN = { queued = true, delayed = true, joined = true, running = true }
local DURATION_BOUNDS = { 5, 25, 100, 500, 2500, 10000, 60000, 300000 }
local settle, end_run

-- The job that carries a started run's body. It ends with its run, so the run does not count it as open.
local function is_carrier(call) return call.name == call.run.carrier end

local function fence_of(call) return call.id .. '#' .. call.attempt end

local function announce(call)
  local outcome = call.outcome or redis_call('HGET', key('journal', call.run.id), call.name .. ':outcome')
  local facts = (call.fault or call.status) .. ' ' .. call.order .. ' ' .. (call.reads or '')
  send_about(call, call.waiter, 'outcome', call.id, facts, outcome)
end

local function count_open(call, change)
  local run = call.run
  changed_runs[run] = true
  if call.lane then run.open = run.open + change else run.sleeps = run.sleeps + change end
end

-- Keep the worker and times of an attempt that will not be the last.
local function archive(call, how, payload)
  local past = { host = call.host, queued = call.queued, started = call.started, ended = call.ended or now, how = how }
  local field = call.name .. ':' .. call.attempt
  redis_call('HSET', key('journal', call.run.id), field, cjson.encode(past), field .. ':outcome', payload or '')
  call.first = call.first or call.started
  call.worker, call.host, call.started, call.ended = nil, nil, nil, nil
end

-- Give the call a cached result, or have it wait for an identical call, or else queue it.
local function look_up(call, at_front)
  local request = parse_cache(call.cache)
  local payload, reads = cache_get(request, call.run)
  if payload then
    call.cached, call.reads, call.cache, call.flight = true, reads, nil, nil
    return settle(call, 'done', payload)
  end
  call.flight = flight_for(request)
  if redis_call('RPUSH', flight_key(call), call.id) == 1 then return enqueue(call, at_front) end
  call.status, changed_calls[call] = 'joined', true
end

local function begin_call(call)
  count_open(call, 1)
  if call.cache then look_up(call) else enqueue(call) end
end

-- When the call that computes a cache entry settles, those that joined it look again. If it failed, the first takes over.
local function leave_flight(call)
  local flight, request = flight_key(call), parse_cache(call.cache)
  call.cache, call.flight = nil, nil
  local led = redis_call('LINDEX', flight, 0) == call.id
  redis_call('LREM', flight, 1, call.id)
  if call.status == 'done' then cache_put(request, call.outcome, call, call.run) end
  if not led then return end
  local ids = redis_call('LRANGE', flight, 0, call.status == 'done' and -1 or 0)
  while #ids > 0 and call.status ~= 'done' do
    local waiter = get_call(ids[1])
    if waiter and waiter.status == 'joined' then return enqueue(waiter, true) end
    redis_call('LPOP', flight)
    ids = redis_call('LRANGE', flight, 0, 0)
  end
  redis_call('DEL', flight)
  for _, id in ipairs(ids) do
    local waiter = get_call(id)
    if waiter and waiter.status == 'joined' then look_up(waiter, true) end
  end
end

local function count_outcome(call)
  local task = get_lane(call.lane).task
  count(task, call.cached and 'cached' or call.status)
  if not call.started then return end
  local took, bucket = now - call.started, 'inf'
  for _, bound in ipairs(DURATION_BOUNDS) do
    if took <= bound then
      bucket = bound
      break
    end
  end
  count(task, bucket)
  if took > 0 then count(task, 'ms', took) end
end

-- `fault` names a failure that has no exception yet: 'lost', 'unknown', 'purged' or 'corrupt'.
function settle(call, status, outcome, fault)
  local run, was = call.run, call.status
  if was == 'queued' then dequeue(call) elseif was == 'delayed' then clear_timer('call', call.id) end
  call.status, call.fault, call.ended, changed_calls[call] = status, fault, now, true
  if is_carrier(call) then return status == 'failed' and end_run(run, 'failed', fault or 'revoked') end
  run.order = run.order + 1
  call.order, call.outcome = run.order, outcome or ''
  count_open(call, -1)
  announce(call)
  if call.lane then
    count_outcome(call)
    -- A result never changes, so its event only points at it.
    log(run, call.cached and 'cached' or fault or status, call.name, status ~= 'done' and outcome)
    if call.cache then leave_flight(call) end
    call.due = nil -- a sleep keeps its deadline, for a run that is carried on after a cancel
  end
  call.lane, call.waiter, call.worker, call.retrying, call.stopping = nil, nil, nil, nil, nil
end

-- Count a worker's death against a call that was one of `running` attempts there. Returns whether it is to blame.
--
-- Only a call that dies alone is blamed, and not before its third death. From the second on, each death halves the
-- crowd that it may run in, which soon parts a call that kills from its neighbours, and barely slows the others.
local function count_death(call, running)
  call.deaths = (call.deaths or 0) + 1
  call.lasted = math.max(call.lasted or 0, now - call.started)
  if running == 1 then return call.deaths >= 3 end
  if call.deaths >= 2 then call.crowd = math.min(call.crowd or running, math.ceil(running / 2)) end
  return false
end

-- The attempt ended without an outcome. `how` is 'lost' if its process died, and else 'returned'. With `running`, the
-- death counts against the call.
local function put_back(call, how, running)
  if call.stopping or call.run.over then return settle(call, 'cancelled') end
  local lane = get_lane(call.lane)
  if how == 'lost' then
    count(lane.task, 'takeover')
    call.losses = (call.losses or 0) + 1
  end
  if running and count_death(call, running) then
    call.blamed_in = call.run.leg
    return settle(call, 'failed', nil, 'lost')
  end
  -- A local call lives only in the process that made it; whoever resumes its caller makes it again.
  if lane.private then return settle(call, 'cancelled') end
  archive(call, how)
  call.retrying = nil
  enqueue(call, true)
end

-- Settle a call now, whatever it is doing. Its attempt, if it has one, is told and can write nothing more.
local function cancel_call(call)
  if call.status == 'running' then send(call.worker, 'stop', fence_of(call), 'cancelled') end
  settle(call, 'cancelled')
end
