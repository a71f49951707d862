-- What a running attempt occupies: a slot of its worker, and a permit of each gate of its lane.
--
-- These follow the worker's `held` hash and not the call's record, since a cancelled or deleted call still fills a
-- slot until its function returns. An entry is 'r' (running) or 'w' (waiting for a child), the number of the grant
-- among its worker's, and the lane.

local function get_pool(name)
  if not pools[name] then
    pools[name] = { name = name, clock = tonumber(redis_call('HGET', key('pools'), name)) or 0 }
  end
  return pools[name]
end

-- A lane's name is its JSON description. Calls that are suspected of killing workers have '!' and their crowd in
-- front of that: the most attempts that may run on the worker while one of them does, itself included.
local function get_lane(text)
  local lane = lanes[text]
  if not lane then
    local crowd, description = string.match(text, '^!(%d*)(.*)$')
    lane = cjson.decode(description or text)
    assert(type(lane.depth) == 'number' and type(lane.task) == 'string', 'not a lane')
    lane.text, lane.crowd, lane.pool = text, crowd and (tonumber(crowd) or 1), lane.kind .. ':' .. lane.queue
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
  if lane.crowd then
    process.crowds = process.crowds or {}
    local name = tostring(lane.crowd)
    local suspects = (process.crowds[name] or 0) + change
    process.crowds[name] = suspects > 0 and suspects or nil
  end
  changed_processes[process] = true
  if change < 0 then process.freed = true end
  for _, gate in ipairs(lane.gates) do
    if gate.concurrency then
      if redis_call('HINCRBY', key('gates'), gate.name, change) <= 0 then redis_call('HDEL', key('gates'), gate.name) end
      if change < 0 then opened_gates[gate.name] = true end
    end
  end
end

local function count_running(process)
  local total = 0
  for _, busy in pairs(process.busy) do total = total + busy end
  return total
end

-- Whether the attempt is running, the number of its grant, and its lane. Nothing if the process does not hold it.
local function read_seat(process, fence)
  local state, number, text = string.match(redis_call('HGET', key('held', process.id), fence) or '', '^(%a)(%d*)(.*)$')
  if state then return state == 'r', number, get_lane(text) end
end

local function write_seat(process, fence, is_running, number, lane)
  redis_call('HSET', key('held', process.id), fence, (is_running and 'r' or 'w') .. number .. lane.text)
end

local function free_slots(process, kind)
  if process.quiet or process.stuck then return 0 end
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

-- Returns whether the attempt was running.
local function release(process, fence)
  local is_running, _, lane = read_seat(process, fence)
  if not lane then return false end
  redis_call('HDEL', key('held', process.id), fence)
  if lane.crowd then clear_timer('trial', process.id .. ' ' .. fence) end
  if is_running then occupy(process, lane, -1) end
  return is_running
end

-- Give a waiting attempt its seat back, or return the gate that has no permit for it.
local function reseat(process, fence)
  local is_running, number, lane = read_seat(process, fence)
  if not lane or is_running then return nil, true end
  for _, gate in ipairs(lane.gates) do
    if permits_left(gate) <= 0 then return gate.name end
  end
  occupy(process, lane, 1)
  write_seat(process, fence, true, number, lane)
  return nil, lane.crowd or #lane.gates > 0
end
