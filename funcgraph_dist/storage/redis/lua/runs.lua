-- The life of a run, and the fences that say who may write to it.
--
-- A fence is "run-#leg" for the coordinator of a leg, and "run-name#attempt" for an attempt of a call.

local KEEP_EVENTS, KEEP_UNSAVED = 3600 * 1000, 600 * 1000

-- `command` is ZADD or ZREM, and `status` may be empty, for the index of all runs.
function Runs.index(run, status, command)
  if not run.thread then return end
  for _, name in ipairs({ status .. ':', status .. ':' .. run.flow }) do
    if command == 'ZADD' then
      redis_call('ZADD', key('index', name), run.made, run.id)
    else
      redis_call('ZREM', key('index', name), run.id)
    end
  end
end

function Runs.set_status(run, status)
  changed.runs[run] = true
  if run.status == status then return end
  if run.status then Runs.index(run, run.status, 'ZREM') end
  Runs.index(run, status, 'ZADD')
  run.status = status
end

-- The owner is the process that coordinates the run. A started run has none, since its body is a job.
function Runs.set_owner(run, process_id)
  if run.owner then redis_call('SREM', key('owns', run.owner), run.id) end
  if process_id then redis_call('SADD', key('owns', process_id), run.id) end
  run.owner, changed.runs[run] = process_id, true
end

function Runs.body_of(run) return run.carrier and Records.call(run.id .. '-' .. run.carrier) end

-- The run that the fence may write to, and the call if the fence is an attempt's. Otherwise nil and the reason.
function Runs.pass(fence)
  local parts = loaded.fences[fence]
  if not parts then
    parts = { string.match(fence, '^((%w+)%-(.*))#(%w+)$') }
    loaded.fences[fence] = parts
  end
  local call_id, run_id, name, attempt_or_leg = parts[1], parts[2], parts[3], parts[4]
  local run = run_id and Records.run(run_id)
  if not run or run.erased then return nil, 'gone' end
  -- A coordinator whose run was finished by another is told so, since there is a result to attach to.
  if run.over then return nil, run.status == 'done' and not run.deleted and 'superseded' or 'cancelled' end
  if name ~= '' then
    local call = Records.call(call_id)
    if not call or call.status ~= 'running' or call.attempt ~= tonumber(attempt_or_leg) then
      return nil, 'superseded'
    end
    -- If Redis lost a grant, two workers have the same attempt. A pool's child is no worker, and writes for its parent.
    if me.worker and call.worker ~= me.id then return nil, 'superseded' end
    return run, call
  end
  if run.leg ~= attempt_or_leg or run.carrier or not UNENDED[run.status] then return nil, 'superseded' end
  -- A lease that has lapsed still counts until someone takes it.
  if run.status == 'abandoned' then
    Runs.set_status(run, 'running')
    Runs.set_owner(run, me.id)
    Timers.clear('thread', run.thread)
  end
  return run
end

-- The record of a fence's author, which is about to change: an attempt's call, or the run for its own body.
function Runs.author_of(fence)
  local run, call = Runs.pass(fence)
  if call and not Calls.is_body(call) then
    changed.calls[call] = true
    return call
  end
  changed.runs[run] = true
  return run
end

-- Make a command that writes under a fence. An author that has been fenced out is told so.
function Runs.fenced(command)
  return function(fence, ...)
    local run, reason = Runs.pass(fence)
    if run then return command(run, fence, ...) end
    Messages.stop(me.id, fence, reason)
    return { reason }
  end
end

-- Refuse every later write, and cancel whatever the run still has open. There may be very many calls, so a timer goes
-- through them in pages, and admission drops any that it meets first.
local function forbid(run)
  run.over, changed.runs[run] = true, true
  if run.open + run.sleeps > 0 then Timers.carry_over('cancel', run.id .. ' 0') end
end

function on_timer.cancel(subject)
  local id, cursor = string.match(subject, '(%w+) (%d+)')
  local run = Records.run(id)
  if not run or not run.over then return end
  local page = redis_call('HSCAN', key('journal', id), cursor, 'MATCH', '*:state', 'COUNT', page_size(BUDGET))
  for at = 1, #page[2], 2 do
    spend(1.5)
    local call = Records.call(id .. '-' .. string.sub(page[2][at], 1, -7))
    if call and OPEN[call.status] then Calls.cancel(call) end
  end
  if page[1] ~= '0' and run.open + run.sleeps > 0 then return Timers.carry_over('cancel', id .. ' ' .. page[1]) end
  run.open, run.sleeps, changed.runs[run] = 0, 0, true
  if run.deleted then Runs.erase(run) end
end

function Runs.dismiss_coordinator(run, reason)
  Messages.stop(run.owner, run.id .. '-#' .. run.leg, reason)
  local body = Runs.body_of(run)
  if body and OPEN[body.status] then Calls.cancel(body) end
end

-- The ttl of a LangGraph node's run is only for when it is done, since LangGraph may resume it from any other status.
local function expire_thread(run)
  local life = run.status ~= 'paused' and run.ttl
  if run.relay and run.status ~= 'done' then life = run.keep end
  if life then Timers.set('thread', run.thread, now + life) end
end

function Runs.finish(run, status, fault)
  Runs.set_status(run, status)
  Runs.set_owner(run, nil)
  run.ended, run.fault, run.closer = now, fault, nil
  Events.log(run, 'end', status)
  Events.tell(run, 'awaiters')
  if status == 'done' or status == 'cancelled' or not run.thread then forbid(run) end
  expire_thread(run)
  if run.keep_runs then Timers.carry_over('trim', run.thread) end
end

-- Its coordinator is gone. If that was only frozen and comes back, `Runs.pass` undoes this.
function Runs.abandon(run)
  Runs.set_status(run, 'abandoned')
  expire_thread(run)
end

function Runs.cancel(run)
  run.pending = nil
  if UNENDED[run.status] then Runs.dismiss_coordinator(run, 'cancelled') end
  if UNENDED[run.status] or run.status == 'paused' then Runs.finish(run, 'cancelled') end
  forbid(run)
end

function Runs.wake(run)
  Runs.set_status(run, 'running')
  Queue.add(Runs.body_of(run), true)
end

function Runs.erase(run)
  Runs.index(run, '', 'ZREM')
  Runs.index(run, run.status, 'ZREM')
  run.deleted, changed.runs[run] = true, true
  redis_call('UNLINK', key('events', run.id), key('secrets', run.id))
  if run.open + run.sleeps > 0 then return end -- The timer that cancels its calls still needs the journal.
  Events.tell(run, 'followers')
  run.erased = true
  redis_call('UNLINK', key('journal', run.id))
end

function Runs.before_saving(run)
  if run.open == 0 then
    Messages.news(run.closer, run.id)
    run.closer = nil
  end
  if changed.logs[run] then Events.tell(run, 'followers') end
end

function Runs.after_saving(run)
  if run.status == 'running' or run.status == 'sleeping' then return end
  -- Calls that outlive their body may still need the context.
  if run.open == 0 or run.over then redis_call('DEL', key('secrets', run.id)) end
  if run.over and run.thread then redis_call('HDEL', key('journal', run.id), 'kept') end
  if run.status == 'abandoned' then return end
  if run.events then redis_call('PEXPIREAT', key('events', run.id), run.ended + KEEP_EVENTS) end
  if not run.thread then
    local expiry = run.ended + (run.events and KEEP_EVENTS or KEEP_UNSAVED)
    redis_call('PEXPIREAT', key('journal', run.id), expiry)
    Blobs.expire_owner(run.id, expiry)
  end
end
