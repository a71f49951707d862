-- Leases, and what happens to the work of a process that is gone.

-- A coordinator renews its lease from a thread, which a body that holds the GIL can starve. So it is reaped only this
-- many leases after its own has lapsed. The key spaces of a process go later still.
local COORDINATOR_GRACE, KEY_SPACE_GRACE = 2, 7

-- The lease clock follows Redis's, but a stretch in which nobody ticked counts for less than a third of a lease.
-- So after an outage, however long, everyone has time to renew.
local function lease_clock()
  if not loaded.lease_clock then
    local clock = redis_call('HMGET', key('lease_clock'), 'lease', 'real', 'survey')
    local passed = math.min(now - (tonumber(clock[2]) or now), math.floor(me.lease * 0.3))
    loaded.lease_clock, loaded.next_survey = (tonumber(clock[1]) or 0) + math.max(0, passed), tonumber(clock[3]) or 0
    redis_call('HSET', key('lease_clock'), 'lease', loaded.lease_clock, 'real', now)
  end
  return loaded.lease_clock
end

function Processes.renew(process)
  redis_call('ZADD', key('leases'), lease_clock() + process.lease, process.id)
  if process.quiet then
    process.quiet = nil
    Slots.review(process)
  end
end

function Processes.register(id, lease, unread)
  me = { id = id, lease = lease, slots = {}, busy = {} }
  loaded.processes[id], changed.processes[me] = me, true
  Messages.open_inbox(id, unread)
  Processes.renew(me)
end

function Processes.has_lapsed(id) return (tonumber(redis_call('ZSCORE', key('leases'), id)) or 0) <= lease_clock() end

-- A death counts against no attempt that was waiting, and against none at all if the worker had been told to stop.
function Processes.may_blame(process) return process.worker and not process.stopping end

-- Put back a page of the attempts that a dead process held. `running` is how many it was running, or 0 to blame none.
function on_timer.lost(subject)
  local name, running, cursor = string.match(subject, '(%S+) (%d+) (%d+)')
  local page = redis_call('HSCAN', key('lost', name), cursor, 'COUNT', page_size(BUDGET / 2))
  for at = 1, #page[2], 2 do
    spend(2)
    local fence = page[2][at]
    local _, held = Garbage.isolate(fence, Slots.read_held, page[2][at + 1])
    local was_running = held and held.is_running
    -- A scan may give an entry twice, and its permits must be given back only once.
    if redis_call('HDEL', key('lost', name), fence) == 1 then
      if was_running then Limits.hold_permits(held.shape.rules, held.costs, -1) end
      Calls.put_back_attempt(fence, 'lost', was_running and running ~= '0' and tonumber(running))
    end
  end
  if redis_call('EXISTS', key('lost', name)) == 1 then
    Timers.carry_over('lost', name .. ' ' .. running .. ' ' .. page[1])
  end
end

-- Deal with a page of the runs that a dead process coordinated. If it comes back, it keeps the rest.
function on_timer.ownerless(process_id)
  while work_left > 0 and not Records.process(process_id) do
    spend(2)
    local run_id = redis_call('SPOP', key('owns', process_id))
    if not run_id then return end
    local run = Records.run(run_id)
    if run and run.thread then Runs.abandon(run) end
    if run and not run.thread then Runs.cancel(run) end
  end
  if not Records.process(process_id) then Timers.carry_over('ownerless', process_id) end
end

function on_timer.sweep(process_id)
  if Records.process(process_id) then return end
  while work_left > 0 do
    spend(1)
    local key_space = redis_call('SPOP', key('spaces', process_id))
    if not key_space then
      -- It may only be cut off, and yet send its last batch again.
      redis_call('EXPIRE', key('batch', process_id), 86400)
      return redis_call('EXPIRE', key('reply', process_id), 86400)
    end
    Threads.delete_key_space(key_space)
  end
  Timers.carry_over('sweep', process_id)
end

function Processes.reap(process)
  local id = process.id
  spend(2)
  for kind in pairs(process.slots) do
    Slots.unlist(process, kind)
  end
  Crews.leave(process)
  redis_call('UNLINK', key('inbox', id))
  redis_call('HDEL', key('processes'), id)
  redis_call('ZREM', key('leases'), id)
  loaded.processes[id], changed.processes[process] = false, nil
  -- The process may come back under the same id, and must then start with nothing held.
  if redis_call('EXISTS', key('held', id)) == 1 then
    local name = id .. '.' .. now_text
    redis_call('RENAME', key('held', id), key('lost', name))
    on_timer.lost(name .. ' ' .. (Processes.may_blame(process) and process.running or 0) .. ' 0')
  end
  on_timer.ownerless(id)
  Timers.set('sweep', id, now + KEY_SPACE_GRACE * process.lease)
end

-- Look at a page of the leases that are late, after the `skipped` that earlier pages have left in place.
function on_timer.late_leases(skipped)
  local clock, size = lease_clock(), page_size(BUDGET)
  local horizon = clock + math.floor(me.lease * 0.4)
  local late = redis_call('ZRANGEBYSCORE', key('leases'), '-inf', horizon, 'WITHSCORES', 'LIMIT', skipped, size)
  for at = 1, #late, 2 do
    if at > 1 and work_left <= 0 then return Timers.carry_over('late_leases', skipped) end
    spend(0.5)
    local process, left = Records.process(late[at]), late[at + 1] - clock
    if not process then
      redis_call('ZREM', key('leases'), late[at])
    elseif left <= (process.worker and 0 or -COORDINATOR_GRACE * process.lease) then
      Processes.reap(process)
    else
      skipped = skipped + 1
      if process.worker and left <= process.lease * 0.4 and not process.quiet then
        -- It is probably gone, so it is given nothing new.
        process.quiet = true
        Slots.review(process)
      end
    end
  end
  if #late == 2 * size then Timers.carry_over('late_leases', skipped) end
end

-- Whether the group's calls can never start: their process is gone, or their queue's workers all lack their task.
local function is_stray(group)
  if group.is_local then return not Records.process(string.sub(group.queue, 2)) end
  if #Crews.serving(group) > 0 then return false end
  local worker = Crews.any_worker_on(group.queue)
  return worker and not worker.quiet
end

function on_timer.stray(name)
  local group = Lanes.group(name)
  if is_stray(group) and Queue.drain(group, not group.is_local and 'unknown' or nil) > 0 then
    Timers.carry_over('stray', name)
  end
end

-- A task is given half a lease to turn up on some worker, which lets a deploy roll.
local function survey_group(name, clock)
  local group = Lanes.group(name)
  if not is_stray(group) then return redis_call('HDEL', key('strays'), name) end
  redis_call('HSETNX', key('strays'), name, clock)
  local since = tonumber(redis_call('HGET', key('strays'), name))
  if group.is_local or clock - since >= me.lease / 2 then Timers.carry_over('stray', name) end
end

-- Look at the leases that are late, and at some of the waiting groups for strays. One tick in the fleet does this, a
-- few times a lease. If each did, losing many processes would cost Redis their number times that of the survivors.
function Processes.survey()
  local clock = lease_clock()
  if clock < loaded.next_survey then return end
  on_timer.late_leases(0)
  local page = redis_call('HSCAN', key('groups'), redis_call('HGET', key('lease_clock'), 'cursor') or 0, 'COUNT', 50)
  redis_call('HSET', key('lease_clock'), 'survey', clock + math.min(500, math.floor(me.lease / 10)), 'cursor', page[1])
  for at = 1, #page[2], 2 do
    if not Garbage.isolate(page[2][at], survey_group, page[2][at], clock) then
      redis_call('HDEL', key('groups'), page[2][at])
    end
  end
end
