-- Admission: the one step that turns a queued call into an attempt. It runs at the end of every batch.
--
-- A job goes straight to the inbox of a worker that has a free slot and knows the task, and its owner is recorded in
-- the same step. Nothing is prefetched, so priority, fairness, limits and cancel hold until the moment a call starts.

local function rate_left(gate)
  if not gate.rate then return math.huge end
  local window = key('window', gate.name)
  local oldest = tonumber(redis_call('LINDEX', window, 0))
  while oldest and oldest + gate.per < now do
    redis_call('LPOP', window)
    oldest = tonumber(redis_call('LINDEX', window, 0))
  end
  local left = gate.rate - redis_call('LLEN', window)
  if left <= 0 then set_timer('gate', gate.name, oldest + gate.per + 1) end
  return left
end

-- How many attempts the lane's gates allow now. A gate that allows none blocks the lane until it opens.
local function pass_gates(lane)
  local room = grants_left
  for _, gate in ipairs(lane.gates) do
    room = math.min(room, permits_left(gate), rate_left(gate))
    if room <= 0 then
      redis_call('ZADD', key('parked', gate.name), 'NX', now - (lane.priority or 0) * PRIORITY_BAND, lane.text)
      redis_call('ZADD', key('lanes', lane.pool), '+inf', lane.text)
      return 0
    end
  end
  return room
end

-- Attempts that have started get permits before calls that have not.
local function seat_wakers(name)
  while true do
    local entry = redis_call('LPOP', key('wakers', name))
    if not entry then break end
    local process_id, fence = string.match(entry, '(%S+) (%S+)')
    local process = get_process(process_id)
    local closed = process and reseat(process, fence)
    if closed then redis_call('LPUSH', key('wakers', closed), entry) else send(process_id, 'slot_back', fence) end
    if closed == name then return end
  end
end

local function knows(process_id, task)
  local pair = process_id .. task
  if known[pair] == nil then known[pair] = redis_call('SISMEMBER', key('knows', process_id), task) == 1 end
  return known[pair]
end

local function is_willing(process, lane)
  return process
    and free_slots(process, lane.kind) > 0
    and lane.depth >= (process.floors[lane.kind] or 0)
    and not (process.floors.stuck and lane.kind == 'async')
    and not (process.floors.full and process.floors.full[lane.depth .. ' ' .. (lane.rank or 0) .. ' ' .. lane.task])
    and (lane.private or knows(process.id, lane.task))
end

-- Whether one more attempt keeps every suspect, this one included, within its crowd.
local function has_room(process, lane)
  if not (lane.crowd or process.crowds or process.reserved) then return true end
  if process.reserved and (lane.crowd or math.huge) > process.reserved then return false end
  local running = count_running(process)
  for crowd in pairs(process.crowds or {}) do
    if running >= tonumber(crowd) then return false end
  end
  return running < (lane.crowd or math.huge)
end

local function can_take(process, lane) return is_willing(process, lane) and has_room(process, lane) end

-- A busy fleet would never be quiet enough for a suspect, so one worker takes nothing else until it is. Its attempts
-- may last for hours, though, so it holds out for three leases, and then works as usual for as long again.
local function reserve_worker(candidates, lane)
  local chosen
  for at = 1, #candidates, 2 do
    local process = get_process(candidates[at])
    if is_willing(process, lane) then
      if process.reserved then return end
      if now > (process.reserved_at or 0) + 6 * process.lease then chosen = chosen or process end
    end
  end
  if chosen and count_running(chosen) >= lane.crowd then
    chosen.reserved, chosen.reserved_at, changed_processes[chosen] = lane.crowd, now, true
  end
end

-- The suspect may have gone to another worker, or have been cancelled.
local function end_reservation(process)
  if not process.reserved then return end
  local is_quiet = count_running(process) < process.reserved
  if is_quiet or now > process.reserved_at + 3 * process.lease then
    process.reserved, process.freed, changed_processes[process] = nil, true, true
    if is_quiet then process.reserved_at = nil end
  end
end

-- A suspect that has outlived its earlier attempts by far is probably innocent, and no longer keeps others away.
function timer_actions.trial(subject)
  local process_id, fence = string.match(subject, '(%S+) (%S+)')
  local process = get_process(process_id)
  if not process then return end
  local is_running, number, lane = read_seat(process, fence)
  if not lane then return end
  local cleared = get_lane(string.match(lane.text, '{.*'))
  if is_running then
    occupy(process, lane, -1)
    occupy(process, cleared, 1)
  end
  write_seat(process, fence, is_running, number, cleared)
end

local function grant(call, lane, process)
  local run = call.run
  local spec = call.spec or redis_call('HGET', key('journal', run.id), call.name)
  if not spec then return settle(call, 'failed', nil, 'corrupt') end
  call.status, call.attempt, call.started = 'running', call.attempt + 1, now
  call.worker, call.host, changed_calls[call] = process.id, process.name, true
  occupy(process, lane, 1)
  for _, gate in ipairs(lane.gates) do
    if gate.rate then
      redis_call('RPUSH', key('window', gate.name), now)
      redis_call('PEXPIRE', key('window', gate.name), gate.per + 1000)
    end
  end
  local fence = fence_of(call)
  process.grants = (process.grants or 10 * now) + 1 -- They go on rising if Redis forgets the worker.
  if process.reserved then process.reserved, process.reserved_at = nil, nil end
  write_seat(process, fence, true, process.grants, lane)
  if lane.crowd then
    local trial = math.max(3 * process.lease, 1.5 * (call.lasted or 0))
    set_timer('trial', process.id .. ' ' .. fence, now + trial)
  end
  local facts = (call.failures or '0') .. (call.retrying and ' 1 ' or ' 0 ') .. run.leg .. ' ' .. (call.first or now_text)
  send_about(call, process.id, 'job', fence, facts .. ' ' .. process.grants .. (call.watched and ' 1 ' or ' 0 ') .. (call.losses or 0), run.thread or '', lane.text, spec)
end

local function admit(name)
  local heads = redis_call('ZRANGE', key('lanes', name), 0, 1, 'WITHSCORES')
  if #heads == 0 then return end
  local free = redis_call('ZREVRANGE', key('free', name), 0, -1, 'WITHSCORES')
  local pool, slots, skipped, at = get_pool(name), 0, 0, -1
  for index = 2, #free, 2 do slots = slots + math.floor(free[index]) end

  local function next_taker(lane)
    for _ = 1, #free / 2 do
      at = (at + 2) % #free
      local process = get_process(free[at])
      if can_take(process, lane) then return process end
    end
  end

  -- Grant the lane's calls up to the next lane's turn. False if no worker could take the first.
  local function serve(lane, room)
    local entries = redis_call('ZRANGEBYSCORE', key('lane', lane.text), '-inf', heads[4] or '+inf', 'LIMIT', 0, room)
    local taken = 0
    for _, id in ipairs(entries) do
      local call = get_call(id)
      if not call or call.status ~= 'queued' then
        set_aside(id)
      elseif call.run.over then
        isolate(id, settle, call, 'cancelled')
      else
        local process = next_taker(lane)
        if not process then break end
        isolate(id, grant, call, lane, process)
        slots = slots - 1
      end
      redis_call('ZREM', key('lane', lane.text), id)
      taken = taken + 1
    end
    if taken == 0 and #entries > 0 then
      if lane.crowd then reserve_worker(free, lane) end
      return false
    end
    grants_left = grants_left - taken
    pool.clock = math.max(pool.clock + 1, heads[2] % PRIORITY_BAND)
    relist(lane)
    return true
  end

  while slots > 0 and #heads > 0 and heads[2] ~= 'inf' do
    if grants_left <= 0 then
      set_timer('pool', name, now)
      break
    end
    local readable, lane = pcall(get_lane, heads[1])
    if readable and lane.pool == name then
      local room = pass_gates(lane)
      if room > 0 and not serve(lane, math.min(room, slots)) then skipped = skipped + 1 end
    else
      set_aside(heads[1])
      redis_call('ZREM', key('lanes', name), heads[1])
    end
    heads = redis_call('ZRANGE', key('lanes', name), skipped, skipped + 1, 'WITHSCORES')
  end
  redis_call('HSET', key('pools'), name, pool.clock)
end

-- Offer a gate to the lanes that it blocked, one at a time: by priority, then whichever has waited longest. Their
-- turns cannot decide it, since those of different pools, or of a lane that has stood still, do not compare.
local function unpark(name)
  local parked = key('parked', name)
  for _ = 1, redis_call('ZCARD', parked) do
    local text = redis_call('ZRANGE', parked, 0, 0)[1]
    local readable, lane = pcall(get_lane, text)
    for _, gate in ipairs(readable and lane.gates or {}) do
      if gate.name == name and math.min(permits_left(gate), rate_left(gate)) <= 0 then return end
    end
    redis_call('ZREM', parked, text)
    if readable then
      relist(lane)
      admit(lane.pool)
    else
      set_aside(text)
    end
  end
end

local function admit_all()
  for name in pairs(opened_gates) do isolate(name, seat_wakers, name) end
  if next(opened_gates) then
    for process in pairs(changed_processes) do publish_slots(process) end
    for name in pairs(opened_gates) do isolate(name, unpark, name) end
  end
  repeat
    for lane in pairs(unlisted_lanes) do
      isolate(lane.text, relist, lane)
      unlisted_lanes[lane], stirred_pools[lane.pool] = nil, true
    end
    for process in pairs(changed_processes) do publish_slots(process) end
    local name = next(stirred_pools)
    if name then
      stirred_pools[name] = nil
      isolate(name, admit, name)
    end
  until not name
end

function timer_actions.gate(name) opened_gates[name] = true end
function timer_actions.pool(name) stirred_pools[name] = true end

-- Fail a page of the lane's calls, and say how many.
local function fail_lane(lane, fault)
  local ids = redis_call('ZRANGE', key('lane', lane.text), 0, 999)
  for _, id in ipairs(ids) do
    local call = get_call(id)
    if call and call.status == 'queued' then isolate(id, settle, call, 'failed', nil, fault) end
    redis_call('ZREM', key('lane', lane.text), id)
  end
  relist(lane)
  return #ids
end
