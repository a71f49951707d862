-- Audits. A failover or a person can drop any key or message, so whoever has waited for a while asks for a check.

local function is_stuck(process)
  return process and (process.stuck or process.refusals and process.refusals.loop_is_stuck)
end

local function audit_queued(call, asked_id)
  Queue.promote(call)
  if changed.calls[call] then return end -- It is on its way into a lane in this very batch.
  local lane = Lanes.of(call)
  if not redis_call('ZSCORE', key('lane', lane.name), call.id) then
    call.waiting_since = call.waiting_since or call.queued
    Queue.add(call)
    Queue.review(lane)
    return Messages.audited(asked_id, 'repaired')
  end
  Queue.review(lane)
  if lane.group.is_local then return end
  local worker = Crews.any_worker_on(lane.group.queue)
  if not worker then
    Messages.audited(asked_id, 'unserved', lane.group.queue)
  elseif is_stuck(worker) then
    Messages.audited(asked_id, 'stuck', worker.name)
  elseif not Blame.has_room(worker, lane.group) then
    Messages.audited(asked_id, 'isolating', worker.name)
  end
end

local function audit_running(call, asked_id)
  local worker = Records.process(call.worker)
  if redis_call('HEXISTS', key('held', call.worker), Calls.fence_of(call)) == 1 then
    if is_stuck(worker) then Messages.audited(asked_id, 'stuck', call.host) end
  elseif worker or not redis_call('ZSCORE', key('timers'), 'sweep ' .. call.worker) then
    -- A worker that has only just been reaped still has its attempts put back, a page at a time.
    Calls.put_back(call, 'returned')
  end
end

local function audit(id, seen_order)
  local call = assert(Records.call(id))
  if call.status == 'joined' then
    -- The call that it waits for may have no caller left to audit it.
    call = Cache.leader_of(call)
    if not call or not OPEN[call.status] then return end
  end
  if call.status == 'queued' then return audit_queued(call, id) end
  if call.status == 'running' then return audit_running(call, id) end
  if Calls.is_body(call) or call.status == 'joined' then return end
  if call.status == 'delayed' then return Timers.set('call', call.id, call.due + 0) end
  -- If the sender has seen this outcome already, its request to run the call again has been lost.
  assert(call.order > tonumber(seen_order) or call.status == 'cancelled')
  Messages.outcome(me.id, call)
end

function commands.audit_call(id, seen_order)
  if not pcall(audit, id, seen_order) then Messages.audited(id, 'missing') end
end

commands.check_fence = Runs.fenced(function() end)

function commands.list_own_legs(cursor)
  local page, fences = redis_call('SSCAN', key('owns', me.id), cursor, 'COUNT', BUDGET), {}
  for _, id in ipairs(page[2]) do
    local run = Records.run(id)
    if run then fences[#fences + 1] = id .. '-#' .. run.leg end
  end
  return { page[1], table.concat(fences, ' ') }
end

function commands.count_jobs() return { redis_call('HLEN', key('held', me.id)) } end

-- Whether the sender has read all that its inbox was ever sent. An entry that has been deleted may still be on its way,
-- so the stream's content cannot tell, but only a stream with no later entry accepts the next id. If there was one, a
-- message behind it lets the sender's cursor pass it.
local function has_read_all(ms, sequence)
  local next_id = ms .. '-' .. (sequence + 1)
  if type(redis.pcall('XADD', key('inbox', me.id), next_id, 'mark', '')) == 'string' then return true end
  Messages.mark()
  return false
end

function commands.reconcile_jobs(cursor, fences)
  local ms, sequence = string.match(cursor, '(%d+)%-(%d+)')
  local has, caught_up = {}, nil
  for fence in string.gmatch(fences, '%S+') do
    has[fence] = true
  end
  for _, fence in ipairs(redis_call('HKEYS', key('held', me.id))) do
    if work_left <= 0 then return end
    if not has[fence] then
      spend(0.5)
      if caught_up == nil then caught_up = has_read_all(ms, sequence) end
      -- A busy worker never catches up. There, only attempts from well before its cursor are judged.
      local call = Records.call_of(fence)
      if caught_up or call and (call.started or now) < ms - 5000 then
        Slots.release(me, fence)
        Calls.put_back_attempt(fence, 'returned')
      end
    end
  end
end
