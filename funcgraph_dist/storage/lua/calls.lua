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
  send(call.waiter, 'outcome', call.id, (call.fault or call.status) .. ' ' .. call.order, outcome)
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

local function take_from_cache(call)
  local space, entry = cache_of(call)
  local payload = cache_get(space, entry, call.run)
  if not payload then return false end
  call.cached, call.cache = true, nil
  settle(call, 'done', payload)
  return true
end

local function begin_call(call)
  count_open(call, 1)
  if call.cache then
    if take_from_cache(call) then return end
    local _, _, _, flight = cache_of(call)
    if redis_call('RPUSH', flight, call.id) > 1 then
      call.status, changed_calls[call] = 'joined', true
      return
    end
  end
  enqueue(call)
end

-- When the call that computes a cache entry settles, those that joined it get the result, or the first takes over.
local function leave_flight(call)
  local space, entry, ttl, flight = cache_of(call)
  call.cache = nil
  local led = redis_call('LINDEX', flight, 0) == call.id
  redis_call('LREM', flight, 1, call.id)
  if call.status == 'done' then cache_put(space, entry, call.outcome, ttl, call.run) end
  while led do
    local id = redis_call('LINDEX', flight, 0)
    if not id then return end
    local waiter = get_call(id)
    if waiter and waiter.status == 'joined' and not take_from_cache(waiter) then return enqueue(waiter, true) end
    redis_call('LPOP', flight)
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

-- The attempt ended without an outcome. `blame` is 'died', or 'alone' if it died as its worker's only suspect.
local function put_back(call, blame)
  -- A local call lives only in the process that made it; whoever resumes its caller makes it again.
  if call.stopping or call.run.over or get_lane(call.lane).private then return settle(call, 'cancelled') end
  if blame then
    call.deaths = (call.deaths or 0) + 1
    count(get_lane(call.lane).task, 'takeover')
    if blame == 'alone' then return settle(call, 'failed', nil, 'lost') end
  end
  archive(call, blame and 'lost' or 'returned')
  call.retrying = nil
  enqueue(call, true)
end

-- Settle a call now, whatever it is doing. Its attempt, if it has one, is told and can write nothing more.
local function cancel_call(call)
  if call.status == 'running' then send(call.worker, 'stop', fence_of(call), 'cancelled') end
  settle(call, 'cancelled')
end
