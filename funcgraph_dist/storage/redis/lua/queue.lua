-- The fair queue. It has three levels, and each is a sorted set whose first member goes next.
--
--   ready:<slots>   the groups that a crew could serve, by priority and then by when each was last served
--   lanes:<group>   a group's lanes, by turn; a lane that a limit blocks has an infinite one
--   lane:<lane>     a lane's calls, oldest first
--
-- A blocked lane is also listed under the limit that blocks it, and costs nothing until that limit has room:
--
--   blocked:<limit>           the groups that have such lanes, in the same order as in `ready`
--   blocked:<limit>\n<group>  those lanes, by the turn that each had
--
-- Turns go round: a lane that has been served gets the turn after the one that its group has reached. The lanes of one
-- tenant get turns one after another, so that many of them count for no more than one.

local PRIORITY_BAND = 2 ^ 44

-- A counter for the whole queue, which orders groups and calls.
local function next_stamp()
  loaded.stamp = (loaded.stamp or tonumber(redis_call('GET', key('stamp'))) or 0) + 1
  return loaded.stamp
end

local function stamp_for(group) return next_stamp() - group.priority * PRIORITY_BAND end

-- `groups` lists every group that has lanes, with the turn that it has reached and how often it has been served.
local function load_progress(group)
  if group.turn then return end
  local turn, served = string.match(redis_call('HGET', key('groups'), group.name) or '', '(%d+) (%d+)')
  group.turn, group.served = tonumber(turn) or 0, tonumber(served) or 0
end

local function next_turn(lane)
  local group = lane.group
  load_progress(group)
  -- A tenant's calls of a group are in one lane unless their limits differ.
  if #lane.rules == 0 then return group.turn + 1 end
  local turn = math.max(group.turn, tonumber(redis_call('HGET', key('turns', group.name), lane.tenant)) or 0) + 1
  redis_call('HSET', key('turns', group.name), lane.tenant, turn)
  return turn
end

local function forget_turn(lane, turn)
  if #lane.rules > 0 and turn and tonumber(redis_call('HGET', key('turns', lane.group.name), lane.tenant)) == turn then
    redis_call('HDEL', key('turns', lane.group.name), lane.tenant)
  end
end

-- List the group with the crews that could serve it. It keeps its place there, unless it goes to the back.
function Queue.list_group(group, to_back)
  for _, name in ipairs(Crews.serving(group)) do
    if to_back then
      redis_call('ZADD', key('ready', name), stamp_for(group), group.name)
    else
      redis_call('ZADD', key('ready', name), 'NX', stamp_for(group), group.name)
      pending.crews[name] = true
    end
    loaded.has_backlog[name] = true
  end
end

function Queue.unlist_group(group)
  for _, name in ipairs(Crews.serving(group)) do
    redis_call('ZREM', key('ready', name), group.name)
    loaded.has_backlog[name] = nil
  end
end

function Queue.has_backlog(name)
  if loaded.has_backlog[name] == nil then loaded.has_backlog[name] = redis_call('EXISTS', key('ready', name)) == 1 end
  return loaded.has_backlog[name]
end

-- A new crew has to learn of the groups that are waiting already.
function on_timer.relist_groups(cursor)
  local page = redis_call('HSCAN', key('groups'), cursor, 'COUNT', 100)
  for at = 1, #page[2], 2 do
    spend(1)
    Garbage.isolate(page[2][at], function() Queue.list_group(Lanes.group(page[2][at])) end)
  end
  if page[1] ~= '0' then Timers.carry_over('relist_groups', page[1]) end
end

local function blocked_lanes(name, group) return key('blocked', name .. '\n' .. group.name) end

function Queue.block(lane, name, turn)
  redis_call('ZADD', key('lanes', lane.group.name), '+inf', lane.name)
  redis_call('ZADD', blocked_lanes(name, lane.group), turn, lane.name)
  redis_call('ZADD', key('blocked', name), 'NX', stamp_for(lane.group), lane.group.name)
end

function Queue.first_blocked(name, group) return redis_call('ZRANGE', blocked_lanes(name, group), 0, 0)[1] end

function Queue.blocked_turn(name, lane)
  return tonumber(redis_call('ZSCORE', blocked_lanes(name, lane.group), lane.name))
end

-- Take a lane, given by its name, off a limit's list, and return the turn that it had there.
function Queue.remove_blocked(name, group, lane_name)
  local lanes = blocked_lanes(name, group)
  local turn = tonumber(redis_call('ZSCORE', lanes, lane_name))
  if not turn then return nil end
  redis_call('ZREM', lanes, lane_name)
  if redis_call('EXISTS', lanes) == 1 then
    redis_call('ZADD', key('blocked', name), stamp_for(group), group.name)
  else
    redis_call('ZREM', key('blocked', name), group.name)
  end
  return turn
end

function Queue.list_lane(lane, turn)
  load_progress(lane.group)
  redis_call('ZADD', key('lanes', lane.group.name), turn, lane.name)
  Queue.list_group(lane.group)
end

local function remove_lane(lane, turn)
  load_progress(lane.group)
  redis_call('ZREM', key('lanes', lane.group.name), lane.name)
  forget_turn(lane, turn)
end

-- The lane has had its turn. Children go ahead of parents that have not started, so their groups keep their place for
-- many turns.
local TURNS_OF_CHILDREN = 16

local function count_turn(group, turn)
  load_progress(group)
  group.turn, group.served = math.max(group.turn, turn), group.served + 1
end

function Queue.end_turn(lane, turn, is_empty)
  local group = lane.group
  count_turn(group, turn)
  if is_empty then
    remove_lane(lane, turn)
  else
    redis_call('ZADD', key('lanes', group.name), next_turn(lane), lane.name)
  end
  if group.depth <= 1 or group.served % TURNS_OF_CHILDREN == 0 then Queue.list_group(group, true) end
end

-- The same for a lane that was served from a limit's list. It goes to the back of that list, and so does its group.
function Queue.end_blocked_turn(name, lane, turn, is_empty)
  local group = lane.group
  count_turn(group, turn)
  if is_empty then
    Queue.remove_blocked(name, group, lane.name)
    return remove_lane(lane, turn)
  end
  redis_call('ZADD', blocked_lanes(name, group), next_turn(lane), lane.name)
  redis_call('ZADD', key('blocked', name), stamp_for(group), group.name)
end

-- The call is queued when the batch's commands are done. One that has waited before goes to the front of its lane.
function Queue.add(call, at_front)
  call.rank, call.tenant = call.run.rank, call.run.tenant
  call.status, call.queued, call.due = 'queued', now, nil
  changed.calls[call] = true
  pending.arrivals[#pending.arrivals + 1] = { call = call, at_front = at_front }
end

function Queue.push(call, lane, at_front)
  redis_call('ZADD', key('lane', lane.name), at_front and call.made - PRIORITY_BAND or next_stamp(), call.id)
  pending.lanes[lane] = pending.lanes[lane] or 'grown'
end

function Queue.remove(call)
  local lane = Lanes.of(call)
  redis_call('ZREM', key('lane', lane.name), call.id)
  Queue.review(lane)
end

-- The lane's first call may have changed, so whatever was decided about the lane no longer holds.
function Queue.review(lane) pending.lanes[lane] = 'changed' end

-- Move a call that was queued before its run's rank rose.
function Queue.promote(call)
  if call.status ~= 'queued' or call.rank == call.run.rank then return end
  Queue.remove(call)
  Queue.add(call)
end

local function update_lane(lane, how)
  local listed = redis_call('ZSCORE', key('lanes', lane.group.name), lane.name)
  if listed and how == 'grown' then return end
  local turn = listed ~= 'inf' and tonumber(listed) or nil
  if how == 'changed' then
    for _, rule in ipairs(lane.rules) do
      turn = Queue.remove_blocked(rule.name, lane.group, lane.name) or turn
    end
    Limits.reconsider_all(lane.rules)
    if redis_call('EXISTS', key('lane', lane.name)) == 0 then
      Limits.drop_claims(lane)
      return remove_lane(lane, turn)
    end
    -- Its first call is probably the same, and must not lose the room that it has saved up before it is looked at.
    Limits.start_claims_grace(lane)
  end
  Queue.list_lane(lane, turn or next_turn(lane))
end

function Queue.update_lanes()
  for lane, how in pairs(pending.lanes) do
    pending.lanes[lane] = nil
    Garbage.isolate(lane.name, update_lane, lane, how)
  end
end

-- Settle a page of the group's calls, blocked ones included, and return how many. A fault makes them failures.
function Queue.drain(group, fault)
  local count = 0
  for _, name in ipairs(redis_call('ZRANGE', key('lanes', group.name), 0, page_size(BUDGET) - 1)) do
    if count > 0 and work_left <= 0 then break end
    local readable, lane = pcall(Lanes.named, name)
    for _, id in ipairs(redis_call('ZRANGE', key('lane', name), 0, page_size(BUDGET) - 1)) do
      spend(1)
      count = count + 1
      local call = Records.call(id)
      if call and call.status == 'queued' then
        Garbage.isolate(id, Calls.settle, call, fault and 'failed' or 'cancelled', nil, fault)
      end
      redis_call('ZREM', key('lane', name), id)
    end
    if readable then
      spend(1)
      Queue.review(lane)
    else
      redis_call('ZREM', key('lanes', group.name), name)
    end
  end
  load_progress(group)
  return count
end

function Queue.save()
  if loaded.stamp then redis_call('SET', key('stamp'), loaded.stamp) end
  for name, group in pairs(loaded.groups) do
    if group.turn and redis_call('EXISTS', key('lanes', name)) == 1 then
      redis_call('HSET', key('groups'), name, group.turn .. ' ' .. group.served)
    elseif group.turn then
      redis_call('HDEL', key('groups'), name)
      redis_call('HDEL', key('strays'), name)
      redis_call('UNLINK', key('turns', name))
      Queue.unlist_group(group)
    end
  end
end
