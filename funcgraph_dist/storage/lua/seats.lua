-- What a running attempt occupies: a slot of its worker, and a permit of each gate of its lane.
--
-- These follow the worker's `held` hash and not the call's record, since a cancelled or deleted call still fills a
-- slot until its function returns. An entry is 'r' (running) or 'w' (waiting for a child), then the lane.

local function get_pool(name)
  if not pools[name] then
    pools[name] = { name = name, clock = tonumber(redis_call('HGET', key('pools'), name)) or 0 }
  end
  return pools[name]
end

-- A lane's name is its JSON description. A leading '!' marks calls suspected of killing workers.
local function get_lane(text)
  local lane = lanes[text]
  if not lane then
    local suspect = string.sub(text, 1, 1) == '!'
    lane = cjson.decode(suspect and string.sub(text, 2) or text)
    assert(type(lane.depth) == 'number' and type(lane.task) == 'string', 'not a lane')
    lane.text, lane.suspect, lane.pool = text, suspect, lane.kind .. ':' .. lane.queue
    lane.private = string.sub(lane.kind, 1, 5) == 'local'
    lane.gates = lane.gates or {}
    lanes[text] = lane
  end
  return lane
end

local function permits_left(gate)
  if not gate.concurrency then return math.huge end
  return gate.concurrency - (tonumber(redis_call('HGET', key('gates'), gate.name)) or 0)
end

-- `change` is 1 to take the seat and -1 to leave it.
local function occupy(process, lane, change)
  process.busy[lane.kind] = (process.busy[lane.kind] or 0) + change
  if lane.suspect then process.suspects = (process.suspects or 0) + change end
  changed_processes[process] = true
  if change < 0 then process.freed = true end
  for _, gate in ipairs(lane.gates) do
    if gate.concurrency then
      if redis_call('HINCRBY', key('gates'), gate.name, change) <= 0 then redis_call('HDEL', key('gates'), gate.name) end
      if change < 0 then opened_gates[gate.name] = true end
    end
  end
end

local function free_slots(process, kind)
  if process.quiet then return 0 end
  return (process.slots[kind] or 0) - (process.busy[kind] or 0)
end

-- The fraction puts the worker that was used longest ago first among equals.
local function publish_slots(process)
  for pool, kind in pairs(process.pools) do
    local free = free_slots(process, kind)
    if free > 0 then
      redis_call('ZADD', key('free', pool), free + 1 - now / 1e13, process.id)
      if process.freed then stirred_pools[pool] = true end
    else
      redis_call('ZREM', key('free', pool), process.id)
    end
  end
  process.freed = nil
end

local function release(process, fence)
  local seat = redis_call('HGET', key('held', process.id), fence)
  if not seat then return end
  redis_call('HDEL', key('held', process.id), fence)
  if string.sub(seat, 1, 1) == 'r' then occupy(process, get_lane(string.sub(seat, 2)), -1) end
end

-- Give a waiting attempt its seat back, or return the gate that has no permit for it.
local function reseat(process, fence)
  local seat = redis_call('HGET', key('held', process.id), fence)
  if not seat or string.sub(seat, 1, 1) ~= 'w' then return nil, true end
  local lane = get_lane(string.sub(seat, 2))
  for _, gate in ipairs(lane.gates) do
    if permits_left(gate) <= 0 then return gate.name end
  end
  occupy(process, lane, 1)
  redis_call('HSET', key('held', process.id), fence, 'r' .. lane.text)
  return nil, lane.suspect or #lane.gates > 0
end
