-- What a running attempt occupies: a slot of its process, and the permits of its limits.
--
-- These follow the process's `held` hash and not the call's record, since a cancelled or deleted call still fills a
-- slot until its function returns. An entry there is 'r' (running) or 'w' (waiting), the number of its grant, its
-- costs joined by commas, and its shape, with spaces before the last two.

local IDLE_PAGE = 16

local function read_held(text)
  local state, grant, listed, shape = string.match(text or '', '^(%a)(%d+) (%S*) (.*)$')
  if not state then return nil end
  local costs
  for cost in string.gmatch(listed, '%d+') do
    costs = costs or {}
    costs[#costs + 1] = tonumber(cost)
  end
  return { is_running = state == 'r', grant = grant, costs = costs, shape = Lanes.shape(shape) }
end
Slots.read_held = read_held

function Slots.held(process, fence) return read_held(redis_call('HGET', key('held', process.id), fence)) end

local function write_held(process, fence, held)
  local costs = held.costs and table.concat(held.costs, ',') or ''
  local text = (held.is_running and 'r' or 'w') .. held.grant .. ' ' .. costs .. ' ' .. held.shape.text
  redis_call('HSET', key('held', process.id), fence, text)
end

function Slots.free(process, kind)
  if process.quiet or process.stuck then return 0 end
  return (process.slots[kind] or 0) - (process.busy[kind] or 0)
end

-- Its free slots are listed anew before anyone looks for one. With `may_take_more`, its crew's backlog gets a look.
local function note_change(process, kind, may_take_more)
  changed.processes[process] = true
  local name = Crews.slots_of(process, kind)
  if not name then return end
  pending.slots[name] = pending.slots[name] or {}
  pending.slots[name][process] = kind
  if may_take_more then
    pending.crews[name], loaded.best_worker[name] = true, nil
  end
end

-- Something has changed about what the process takes.
function Slots.review(process)
  changed.processes[process] = true
  for kind in pairs(process.slots) do
    note_change(process, kind, true)
  end
end

function Slots.unlist(process, kind)
  local name = Crews.slots_of(process, kind)
  if not name then return end
  redis_call('ZREM', key('idle', name), process.id)
  loaded.best_worker[name] = nil
  if pending.slots[name] then pending.slots[name][process] = nil end
end

local function publish(name)
  for process, kind in pairs(pending.slots[name] or {}) do
    local free = math.ceil(Slots.free(process, kind))
    if free > 0 then
      -- The fraction puts the worker that was used longest ago first among equals. Those that refuse some calls go
      -- last, or in a rolling deploy every call would be offered to each worker that is shutting down.
      redis_call('ZADD', key('idle', name), (process.refusals and 0 or free) + 1 - now / 1e13, process.id)
    else
      redis_call('ZREM', key('idle', name), process.id)
    end
  end
  pending.slots[name] = nil
end

function Slots.publish_all()
  for name in pairs(pending.slots) do
    publish(name)
  end
end

-- The process with the most free slots of this name, if any has one.
function Slots.best(name)
  local best = loaded.best_worker[name]
  if best == false or best and Slots.free(best.process, best.kind) > best.second then return best and best.process end
  publish(name)
  local top = redis_call('ZREVRANGE', key('idle', name), 0, 1, 'WITHSCORES')
  local process, kind = top[1] and Records.process(top[1]), string.match(name, ':(.*)$')
  if top[1] and not (process and Slots.free(process, kind) > 0 and Crews.slots_of(process, kind) == name) then
    redis_call('ZREM', key('idle', name), top[1])
    return Slots.best(name)
  end
  -- It stays the choice for as long as it has no fewer free slots than the next.
  local second = math.max(0, math.floor(tonumber(top[4]) or 0) - 1)
  loaded.best_worker[name] = process and { process = process, kind = kind, second = second } or false
  return process
end

-- The first of the processes with a free slot of this name that passes the test.
function Slots.find(name, test, group)
  local best = Slots.best(name)
  if not best or test(best, group) then return best end
  publish(name)
  local from = 0
  repeat
    local ids = redis_call('ZREVRANGE', key('idle', name), from, from + IDLE_PAGE - 1)
    for _, id in ipairs(ids) do
      local process = Records.process(id)
      if process and Slots.free(process, group.kind) > 0 and test(process, group) then return process end
    end
    from = from + IDLE_PAGE
  until #ids < IDLE_PAGE
end

-- `change` is 1 to take the slot and the permits, and -1 to leave them. The calls of a batch share one slot.
local function occupy(process, held, change)
  local group = held.shape.group
  local billionths = (process.busy[group.kind] or 0) * 1e9 + change * math.ceil(1e9 / (group.batch or 1))
  process.busy[group.kind] = math.floor(billionths + 0.5) / 1e9
  process.running = (process.running or 0) + change
  note_change(process, group.kind, change < 0)
  if group.crowd or process.crowds or process.reserved then Blame.count_running(process, group, change) end
  Limits.hold_permits(held.shape.rules, held.costs, change)
end

function Slots.take(process, fence, shape, costs)
  -- The numbers start from the time, so that they go on rising if Redis forgets the worker. Its keeper relies on that.
  process.grants = (process.grants or 10 * now) + 1
  local held = { is_running = true, grant = process.grants, costs = costs, shape = shape }
  occupy(process, held, 1)
  write_held(process, fence, held)
end

-- Returns what the attempt held, if anything.
function Slots.release(process, fence)
  local held = Slots.held(process, fence)
  redis_call('HDEL', key('held', process.id), fence)
  if not held then return nil end
  if held.is_running then occupy(process, held, -1) end
  if held.shape.group.crowd then Timers.clear('trial', process.id .. ' ' .. fence) end
  return held
end

function Slots.change_shape(process, fence, held, shape)
  if held.is_running then occupy(process, held, -1) end
  held.shape = shape
  if held.is_running then occupy(process, held, 1) end
  write_held(process, fence, held)
end

function Slots.give_up(process, fence)
  local held = Slots.held(process, fence)
  if not held then return end
  if held.is_running then
    occupy(process, held, -1)
    held.is_running = false
    return write_held(process, fence, held)
  end
  -- It waits again before its permits have come back. Given them now, it would keep them from its child.
  for _, rule in ipairs(held.shape.rules) do
    if Limits.has_returning(rule.name) then
      redis_call('LREM', key('returning', rule.name), 0, process.id .. ' ' .. fence)
      Limits.reconsider(rule.name)
    end
  end
end

-- Give a waiting attempt its slot and permits back, or return the name of the limit that has none for it.
local function restore(process, fence)
  local held = Slots.held(process, fence)
  if held and not held.is_running then
    local lacking = Limits.lacking_permits(held.shape.rules, held.costs)
    if lacking then return lacking end
    held.is_running = true
    occupy(process, held, 1)
    write_held(process, fence, held)
    -- An attempt waits for the message only if its job had limits or a crowd, and it may have lost the crowd since.
    if #held.shape.rules == 0 and not process.has_had_suspects then return nil end
  end
  Messages.slot_back(process.id, fence)
end

local function wait_for_permits(name, entry, push)
  redis_call(push, key('returning', name), entry)
  Limits.set_returning(name, true)
end

function Slots.take_back(process, fence)
  local lacking = restore(process, fence)
  if lacking then wait_for_permits(lacking, process.id .. ' ' .. fence, 'RPUSH') end
end

-- Give the limit's permits to the attempts that want theirs back, in order. Returns whether all have them.
function Slots.serve_returning(name)
  while Limits.has_returning(name) do
    if work_left <= 0 then
      Limits.reconsider(name)
      return false
    end
    spend(1)
    local entry = redis_call('LPOP', key('returning', name))
    if not entry then Limits.set_returning(name, false) end
    local process_id, fence = string.match(entry or '', '(%S+) (%S+)')
    local process = process_id and Records.process(process_id)
    local lacking = process and restore(process, fence)
    if lacking then wait_for_permits(lacking, entry, 'LPUSH') end
    if lacking == name then return false end
  end
  return true
end
