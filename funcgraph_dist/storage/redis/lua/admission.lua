-- Admission: the one step that turns a queued call into an attempt. It runs at the end of every batch.
--
-- A job goes straight to the inbox of a worker that has a free slot and knows the task, and its owner is recorded in
-- the same step. Nothing is prefetched, so priority, fairness, limits and cancel hold until the moment a call starts.

-- However much the batch's commands have done, admission gets this much of a budget.
local LEAST_WORK = BUDGET / 2
local MOST_PER_TURN = 64
local MOST_REFUSALS = 4

function Admission.is_willing(process, group)
  local refusals = process.refusals
  if not refusals then return true end
  if refusals.least_depth and not group.is_local and group.depth < refusals.least_depth then return false end
  if refusals.loop_is_stuck and group.kind == 'async' then return false end
  return not (refusals.crowded and refusals.crowded[group.depth .. ' ' .. group.rank .. ' ' .. group.task])
end

local function can_take(process, group)
  if not Admission.is_willing(process, group) then return false end
  return Blame.has_room(process, group)
end

-- A batch is gathered on one worker, so its calls go to the same one until it is full.
local function filling_worker(group)
  local id, count = string.match(redis_call('HGET', key('filling'), group.name) or '', '(%S+) (%d+)')
  local process = id and Records.process(id)
  if process and Slots.free(process, group.kind) > 0 and can_take(process, group) then
    for _, name in ipairs(Crews.serving(group)) do
      if name == Crews.slots_of(process, group.kind) then return process, tonumber(count) end
    end
  end
end

local function count_into_batch(group, process)
  local filling, count = filling_worker(group)
  count = filling == process and count + 1 or 1
  if count < group.batch then
    redis_call('HSET', key('filling'), group.name, process.id .. ' ' .. count)
    if count == 1 then Timers.set('filling', group.name, now + group.wait) end
  else
    redis_call('HDEL', key('filling'), group.name)
  end
end

-- The batch has started short, so the next call begins a new one.
function on_timer.filling(name) redis_call('HDEL', key('filling'), name) end

local function choose_worker(group)
  local chosen = group.batch and filling_worker(group)
  if chosen then return chosen end
  for _, name in ipairs(Crews.serving(group)) do
    local process = Slots.find(name, can_take, group)
    if process and not (chosen and Slots.free(chosen, group.kind) >= Slots.free(process, group.kind)) then
      chosen = process
    end
  end
  return chosen
end

local function grant(call, lane, process)
  local spec = call.spec or redis_call('HGET', key('journal', call.run.id), call.name)
  if not spec then return Calls.settle(call, 'failed', nil, 'corrupt') end
  call.status, call.attempt, call.started = 'running', call.attempt + 1, now
  call.worker, call.host = process.id, process.name
  call.tenant, call.blocked_by, call.passes = nil, nil, nil
  changed.calls[call] = true
  local group, fence = lane.group, Calls.fence_of(call)
  if group.batch then count_into_batch(group, process) end
  Slots.take(process, fence, lane.shape, call.costs)
  Limits.charge(lane, call.costs)
  if group.crowd then Blame.begin_trial(process, call) end
  Messages.job(call, process, lane.shape, spec)
end

local function is_contended(name) return redis_call('EXISTS', key('blocked', name)) == 1 end

local function are_slots_contended(group)
  for _, name in ipairs(Crews.serving(group)) do
    if Queue.has_backlog(name) then return true end
  end
  return false
end

-- A call that nothing is waiting ahead of starts without ever being written to the queue.
local function start_at_once(call, lane)
  if are_slots_contended(lane.group) then return false end
  for _, rule in ipairs(lane.rules) do
    if is_contended(rule.name) then return false end
  end
  local process = choose_worker(lane.group)
  if not process or Limits.blocking(lane, call) then return false end
  spend(1)
  grant(call, lane, process)
  return true
end

local function take_in(call, at_front)
  if call.status ~= 'queued' or call.run.erased then return end
  local lane = Lanes.of(call)
  -- Once a call of this batch has had to wait, no later one may overtake it.
  if next(pending.lanes) or call.run.over or not start_at_once(call, lane) then Queue.push(call, lane, at_front) end
end

local function take_in_arrivals()
  local arrivals = pending.arrivals
  pending.arrivals = {}
  for _, arrival in ipairs(arrivals) do
    Garbage.isolate(arrival.call.id, take_in, arrival.call, arrival.at_front)
  end
  Queue.update_lanes()
end

-- The call that an entry of a lane stands for, unless the entry is only to be dropped.
local function startable(id)
  local call = Records.call(id)
  if not call or call.status ~= 'queued' then return Garbage.set_aside(id) end
  if not call.run.over then return call end
  Garbage.isolate(id, Calls.settle, call, 'cancelled')
end

-- Give a lane its turn: up to `most` of its calls. Returns false if no worker could take the first.
local function serve_lane(lane, turn, most)
  local ids = redis_call('ZRANGE', key('lane', lane.name), 0, most)
  local taken, blocking = 0, nil
  while taken < math.min(most, #ids) do
    local id = ids[taken + 1]
    local call = startable(id)
    if call then
      local process = choose_worker(lane.group)
      blocking = process and Limits.blocking(lane, call)
      if not process or blocking then break end
      Garbage.isolate(id, grant, call, lane, process)
    end
    taken = taken + 1
  end
  if taken == 0 and #ids > 0 and not blocking then return false end
  spend(1 + taken)
  if taken > 0 then redis_call('ZREM', key('lane', lane.name), unpack(ids, 1, taken)) end
  if taken == 0 and blocking then
    Queue.block(lane, blocking, turn)
  else
    Queue.end_turn(lane, turn, taken == #ids)
  end
  -- A limit wakes one lane at a time, and each that has been looked at passes that on to the next.
  for _, rule in ipairs(lane.rules) do
    if rule.name ~= blocking then Limits.reconsider(rule.name) end
  end
  return true
end

-- Serve the group's first lane. Returns false if it has none that could be.
local function serve_group(group, has_rival)
  local heads = redis_call('ZRANGEBYSCORE', key('lanes', group.name), '-inf', '(+inf', 'WITHSCORES', 'LIMIT', 0, 2)
  if #heads == 0 then
    Queue.unlist_group(group)
    return true
  end
  local readable, lane = pcall(Lanes.named, heads[1])
  if not readable or lane.group ~= group then
    Garbage.set_aside(heads[1])
    redis_call('ZREM', key('lanes', group.name), heads[1])
    return true
  end
  local process = choose_worker(group)
  if not process then
    if group.crowd then Blame.reserve_worker(group) end
    return false
  end
  -- A lane that nobody is waiting behind fills the worker in one turn.
  local is_alone = not (has_rival or heads[3] or #lane.rules > 0)
  local slots = is_alone and math.min(math.ceil(Slots.free(process, group.kind)), MOST_PER_TURN) or 1
  local most = (#lane.rules == 0 and group.batch or 1) * slots
  return serve_lane(lane, tonumber(heads[2]), page_size(most))
end

-- Fill the free slots of one name from the groups that are ready for them.
local function fill_slots(name)
  local skipped = 0
  while Queue.has_backlog(name) and Slots.best(name) do
    -- The limits that have room must first wake the lanes that they blocked, or those would be overtaken.
    if work_left <= 0 or next(pending.limits) then
      pending.crews[name] = true
      return
    end
    local heads = redis_call('ZRANGE', key('ready', name), skipped, skipped + 1)
    if #heads == 0 then return end
    local readable, group = pcall(Lanes.group, heads[1])
    local is_served_here = false
    for _, serving in ipairs(readable and group.name == heads[1] and Crews.serving(group) or {}) do
      is_served_here = is_served_here or serving == name
    end
    if not is_served_here then
      redis_call('ZREM', key('ready', name), heads[1])
    elseif not serve_group(group, heads[2]) then
      skipped = skipped + 1
    end
  end
end

-- While nothing waits for a slot, a lane takes its turn where it is, since its limit would only block it again.
local function serve_blocked_lane(name, lane, call, is_last)
  local process = not (call.run.over or are_slots_contended(lane.group)) and choose_worker(lane.group)
  local turn = process and Queue.blocked_turn(name, lane)
  if not turn then return false end
  spend(1)
  Garbage.isolate(call.id, grant, call, lane, process)
  redis_call('ZREM', key('lane', lane.name), call.id)
  Queue.end_blocked_turn(name, lane, turn, is_last)
  Limits.reconsider_all(lane.rules)
  return true
end

-- Look at a lane that the limit blocks. Returns whether that used up or moved anything, and whether the limit refused.
local function wake_lane(name, group, lane_name)
  local readable, lane = pcall(Lanes.named, lane_name)
  if not readable or lane.group ~= group then return Queue.remove_blocked(name, group, lane_name) ~= nil end
  local ids = redis_call('ZRANGE', key('lane', lane.name), 0, 1)
  local call = ids[1] and Records.call(ids[1])
  if call and call.status == 'queued' then
    local blocking = Limits.blocking(lane, call)
    if blocking == name then return false, true end
    if not blocking and serve_blocked_lane(name, lane, call, #ids == 1) then return true end
  end
  local turn = Queue.remove_blocked(name, group, lane.name)
  if not turn then return Limits.drop_claims(lane) end
  spend(1)
  Limits.start_claims_grace(lane)
  Queue.list_lane(lane, turn)
  return serve_group(group, true)
end

local function wake_group(name, group_name)
  local readable, group = pcall(Lanes.group, group_name)
  local lane_name = readable and group.name == group_name and Queue.first_blocked(name, group)
  if lane_name then return wake_lane(name, group, lane_name) end
  spend(0.5)
  redis_call('ZREM', key('blocked', name), group_name)
end

-- Offer a limit's room: to attempts that want their permits back, then to a lane that has claimed it, and then to
-- each group in turn. One grant ends the offer, which is then made again from the start. So do a few refusals, since
-- the limit is then as good as full, and is offered again when it has room for one of those.
local function offer_limit(name)
  if not Slots.serve_returning(name) then return end
  local claimant = Limits.claimant(name)
  if claimant and wake_lane(name, Lanes.named(claimant).group, claimant) then return Limits.reconsider(name) end
  local seen, refusals, size = {}, 0, MOST_REFUSALS
  repeat
    -- A group that is looked at may move or go, so each page starts from the first.
    size = size * 2
    local names = redis_call('ZRANGE', key('blocked', name), 0, size - 1)
    for _, group_name in ipairs(names) do
      if not seen[group_name] then
        seen[group_name] = true
        local has_moved, was_refused = wake_group(name, group_name)
        if has_moved or work_left <= 0 then return Limits.reconsider(name) end
        refusals = refusals + (was_refused and 1 or 0)
        if refusals == MOST_REFUSALS then return end
      end
    end
  until #names < size
end

function on_timer.fill_slots(name) pending.crews[name] = true end

function Admission.run()
  work_left = math.max(work_left, LEAST_WORK)
  take_in_arrivals()
  while work_left > 0 do
    local limit, slots = next(pending.limits), next(pending.crews)
    if limit then
      spend(0.5)
      pending.limits[limit] = nil
      Garbage.isolate(limit, offer_limit, limit)
    elseif slots then
      pending.crews[slots] = nil
      Garbage.isolate(slots, fill_slots, slots)
    else
      break
    end
    take_in_arrivals()
  end
  for name in pairs(pending.limits) do
    Timers.carry_over('limit', name)
  end
  for name in pairs(pending.crews) do
    Timers.carry_over('fill_slots', name)
  end
end
