-- audit_call: check on a call that the sender has waited a while for, and repair what Redis or a person has dropped.
--
-- ARGV   the call's id, the order of an outcome of it that the sender has had already
-- It answers with messages: the outcome again, 'missing', 'repaired' (so others may need it too), 'unserved' or 'stuck'.

local function is_stuck(process_id)
  local process = get_process(process_id)
  return process and (process.stuck or process.floors.stuck)
end

local function audit(id, had)
  local call = assert(get_call(id))
  if call.status == 'joined' then -- it waits for another call, which may have no caller left to audit it
    call = assert(get_call(redis_call('LINDEX', flight_key(call), 0)))
  end
  if not OPEN[call.status] then
    if is_carrier(call) then return end
    assert(call.order > tonumber(had) or call.status == 'cancelled') -- or the request to run it again was lost
    call.waiter = me.id
    announce(call)
    call.waiter = nil
  elseif call.status == 'queued' then
    promote(call)
    local lane = lane_of(call)
    unlisted_lanes[lane] = true
    if not redis_call('ZSCORE', key('lane', lane.text), call.id) then
      enqueue(call)
      send(me.id, 'audited', id, 'repaired')
    elseif not lane.private and redis_call('EXISTS', key('serving', lane.queue)) == 0 then
      send(me.id, 'audited', id, 'unserved', lane.queue)
    elseif not lane.private then
      local worker_id = redis_call('SRANDMEMBER', key('serving', lane.queue))
      local worker = get_process(worker_id)
      if is_stuck(worker_id) then
        send(me.id, 'audited', id, 'stuck', worker.name)
      elseif worker and not has_room(worker, lane) then
        send(me.id, 'audited', id, 'isolating', worker.name)
      end
    end
  elseif call.status == 'delayed' and not is_carrier(call) then
    set_timer('call', call.id, call.due + 0)
  elseif call.status == 'running' and redis_call('HEXISTS', key('held', call.worker), fence_of(call)) == 0 then
    put_back(call, 'returned')
  elseif call.status == 'running' and is_stuck(call.worker) then
    send(me.id, 'audited', id, 'stuck', call.host)
  end
end

function commands.audit_call(id, had)
  if not pcall(audit, id, had) then send(me.id, 'audited', id, 'missing') end
end

-- check_fence: tell the sender if its fence has gone stale.
commands.check_fence = fenced(function() end)

-- list_own_legs: reply with the fences of the legs that the sender coordinates, joined by spaces.
function commands.list_own_legs()
  local found = {}
  for _, id in ipairs(redis_call('SMEMBERS', key('owns', me.id))) do
    local run = get_run(id)
    if run then found[#found + 1] = id .. '-#' .. run.leg end
  end
  return { table.concat(found, ' ') }
end

-- Whether the sender has read all that its inbox was ever sent. An entry that has been deleted may still be on its way,
-- so the stream's content cannot tell, but only a stream with no later entry accepts the next id. If there was one, a
-- message behind it lets the sender's cursor pass it.
local function has_read_all(ms, sequence)
  if type(redis.pcall('XADD', key('inbox', me.id), ms .. '-' .. (sequence + 1), 'mark', '')) == 'string' then return true end
  send(me.id, 'mark', '')
  return false
end

-- reconcile_jobs: take back the attempts whose job never reached the sender.
--
-- ARGV   the last inbox entry that it had read, then the fences of the attempts that it had, joined by spaces
function commands.reconcile_jobs(cursor, running)
  local ms, sequence = string.match(cursor, '(%d+)%-(%d+)')
  local has, caught_up = {}, nil
  for fence in string.gmatch(running, '%S+') do has[fence] = true end
  for _, fence in ipairs(redis_call('HKEYS', key('held', me.id))) do
    if not has[fence] then
      if caught_up == nil then caught_up = has_read_all(ms, sequence) end
      -- A busy worker never catches up. There, only attempts from well before its cursor are judged.
      local call = get_call(string.match(fence, '^[^#]*'))
      if caught_up or call and (call.started or now) < ms - 5000 then take_back(me, fence) end
    end
  end
end
