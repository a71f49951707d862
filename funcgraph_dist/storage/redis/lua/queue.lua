-- The fair queue. Each call gets a turn, and admission takes the lowest.
--
-- A run's calls are spaced a stride apart, starting from the turn being served, so a run that arrives behind another's
-- backlog is interleaved with it. Children have a shorter stride, which puts them ahead of unstarted parents.

local PRIORITY_BAND, STRIDE, CHILD_STRIDE = 2 ^ 44, 64, 4

local function lane_of(call)
  local text = call.rank and '{"rank":' .. call.rank .. ',' .. string.sub(call.lane, 2) or call.lane
  return get_lane(call.crowd and '!' .. call.crowd .. text or text)
end

local function first_turn(lane)
  return redis_call('ZRANGE', key('lane', lane.text), 0, 0, 'WITHSCORES')[2]
end

-- List the lane under its first call's turn, which also lifts a gate's block.
local function relist(lane)
  local turn = first_turn(lane)
  if turn then
    redis_call('ZADD', key('lanes', lane.pool), turn, lane.text)
  else
    redis_call('ZREM', key('lanes', lane.pool), lane.text)
  end
end

-- The turn that is being served. The clock alone can be far past it: other priorities move it too, and so do the lanes
-- that were served while this backlog could not be. Calls that wait for a gate compete only with their own lane.
local function front_of(lane)
  local first = #lane.gates > 0 and first_turn(lane)
  if first then return first % PRIORITY_BAND + 1 end
  local band = 0 - (lane.priority or 0) * PRIORITY_BAND
  first = redis_call('ZRANGEBYSCORE', key('lanes', lane.pool), band, band + PRIORITY_BAND - 1, 'WITHSCORES', 'LIMIT', 0, 1)[2]
  return math.min(get_pool(lane.pool).clock, first and first % PRIORITY_BAND + 1 or math.huge)
end

-- A call that has waited before (for a retry, or on a dead worker) goes to the front.
local function enqueue(call, at_front)
  call.rank = call.run.rank
  local lane, run = lane_of(call), call.run
  if not lane.front then
    lane.front = front_of(lane)
    lane.flow = string.sub(redis.sha1hex(lane.text), 1, 8)
  end
  local turn = lane.front
  if not at_front then
    run.turns = run.turns or {}
    turn = math.max(turn, run.turns[lane.flow] or 0)
    run.turns[lane.flow] = turn + (lane.depth > 1 and CHILD_STRIDE or STRIDE)
    changed_runs[run] = true
  end
  redis_call('ZADD', key('lane', lane.text), turn - (lane.priority or 0) * PRIORITY_BAND, call.id)
  call.status, call.queued, call.due = 'queued', now, nil
  changed_calls[call], unlisted_lanes[lane] = true, true
end

local function dequeue(call)
  local lane = lane_of(call)
  redis_call('ZREM', key('lane', lane.text), call.id)
  unlisted_lanes[lane] = true
end

-- Move a call that was queued before its run's rank rose.
local function promote(call)
  if call.status ~= 'queued' or call.rank == call.run.rank then return end
  dequeue(call)
  enqueue(call)
end

local function delay(call, due)
  call.status, call.due, changed_calls[call] = 'delayed', due, true
  set_timer('call', call.id, due)
end

local function set_aside(entry)
  redis_call('LPUSH', key('garbage'), entry)
  redis_call('LTRIM', key('garbage'), 0, 99)
  redis_call('EXPIRE', key('garbage'), 86400)
end

-- Work on one entry that may be corrupt, without letting it stop the rest. Returns whether that worked.
local function isolate(entry, action, ...)
  local worked = pcall(action, ...)
  if not worked then set_aside(entry) end
  return worked
end
