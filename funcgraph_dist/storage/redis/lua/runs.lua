-- The life of a run, and the fences that say who may write to it.
--
-- A leg is one stretch of a run under one coordinator. A fence is "run-#leg" for that coordinator, and
-- "run-name#attempt" for an attempt of a call.

local ACTIVE = { running = true, sleeping = true, abandoned = true }
local KEEP_EVENTS, KEEP_UNSAVED = 3600 * 1000, 600 * 1000

local function index_run(run, status, listed)
  if not run.thread then return end
  for _, name in ipairs({ status .. ':', status .. ':' .. run.flow }) do
    if listed then redis_call('ZADD', key('index', name), run.made, run.id) else redis_call('ZREM', key('index', name), run.id) end
  end
end

local function set_status(run, status)
  changed_runs[run] = true
  if run.status == status then return end
  if run.status then index_run(run, run.status, false) end
  index_run(run, status, true)
  run.status = status
end

local function set_owner(run, process_id)
  if run.owner then redis_call('SREM', key('owns', run.owner), run.id) end
  if process_id then redis_call('SADD', key('owns', process_id), run.id) end
  run.owner, changed_runs[run] = process_id, true
end

local function carrier_of(run) return run.carrier and get_call(run.id .. '-' .. run.carrier) end

-- The run that the fence may write to, and the call if it is an attempt's; else nil and the reason.
local function pass(fence)
  local parts = fences[fence]
  if not parts then
    parts = { string.match(fence, '^((%w+)%-(.*))#(%w+)$') }
    fences[fence] = parts
  end
  local run = parts[2] and get_run(parts[2])
  if not run or run.erased then return nil, 'gone' end
  -- A coordinator whose run was finished by another is told so, since there is a result to attach to.
  if run.over then return nil, run.status == 'done' and not run.deleted and 'superseded' or 'cancelled' end
  if parts[3] ~= '' then
    local call = get_call(parts[1])
    -- If Redis lost a grant, two workers have the same attempt. A pool's child is no worker, and writes for its parent.
    local current = call and call.attempt == tonumber(parts[4]) and (call.worker == me.id or not me.worker)
    if current and call.status == 'running' then return run, call end
    return nil, 'superseded'
  end
  if run.leg ~= parts[4] or run.carrier or not ACTIVE[run.status] then return nil, 'superseded' end
  if run.status == 'abandoned' then -- a lapsed lease still counts until someone takes it
    set_status(run, 'running')
    set_owner(run, me.id)
    clear_timer('thread', run.thread)
  end
  return run
end

-- The record of a fence's author, which is about to change: an attempt's call, or the run for its own body.
local function mark_changed(fence)
  local run, call = pass(fence)
  if call and not is_carrier(call) then
    changed_calls[call] = true
    return call
  end
  changed_runs[run] = true
  return run
end

-- A command that writes under a fence. A writer that has been fenced out is told so.
local function fenced(command)
  return function(fence, ...)
    local run, reason = pass(fence)
    if run then return command(run, fence, ...) end
    send(me.id, 'stop', fence, reason)
    return { reason }
  end
end

-- Cancel whatever the run still has open, and refuse every later write. There may be very many calls, so a timer
-- goes through them in pages; admission drops any that it meets first.
local function forbid(run)
  run.over, changed_runs[run] = true, true
  if run.open + run.sleeps > 0 then set_timer('cancel', run.id .. ' 0', now) end
end

local function dismiss_coordinator(run, reason)
  send(run.owner, 'stop', run.id .. '-#' .. run.leg, reason)
  local carrier = carrier_of(run)
  if carrier and OPEN[carrier.status] then cancel_call(carrier) end
end

-- The ttl of a graph's node is only for when it is done: LangGraph may resume it from any other status.
local function expire_thread(run)
  local life = run.status ~= 'paused' and run.ttl
  if run.relay and run.status ~= 'done' then life = run.keep end
  if life then set_timer('thread', run.thread, now + life) end
end

function end_run(run, status, fault)
  set_status(run, status)
  set_owner(run, nil)
  run.ended, run.fault, run.closer = now, fault, nil
  log(run, 'end', status)
  wake(run, 'awaiters')
  if status == 'done' or status == 'cancelled' or not run.thread then forbid(run) end
  expire_thread(run)
end

-- Its coordinator is gone. If that was only frozen and comes back, `pass` undoes this.
local function abandon_run(run)
  set_status(run, 'abandoned')
  expire_thread(run)
end

local function cancel_run(run)
  run.pending = nil
  if ACTIVE[run.status] then dismiss_coordinator(run, 'cancelled') end
  if ACTIVE[run.status] or run.status == 'paused' then end_run(run, 'cancelled') end
  forbid(run)
end

local function wake_run(run)
  set_status(run, 'running')
  enqueue(carrier_of(run), true)
end

local function erase_run(run)
  index_run(run, '', false)
  index_run(run, run.status, false)
  run.deleted, changed_runs[run] = true, true
  redis_call('UNLINK', key('events', run.id), key('secrets', run.id))
  if run.open + run.sleeps > 0 then return end -- the cancel timer still needs the journal
  wake(run, 'followers')
  run.erased = true
  redis_call('UNLINK', key('journal', run.id))
end

function timer_actions.cancel(subject)
  local id, cursor = string.match(subject, '(%w+) (%d+)')
  local run = get_run(id)
  if not run or not run.over then return end
  local page = redis_call('HSCAN', key('journal', id), cursor, 'MATCH', '*:state', 'COUNT', 2000)
  for at = 1, #page[2], 2 do
    local call = get_call(id .. '-' .. string.sub(page[2][at], 1, -7))
    if call and OPEN[call.status] then cancel_call(call) end
  end
  if page[1] ~= '0' and run.open + run.sleeps > 0 then return set_timer('cancel', id .. ' ' .. page[1], now) end
  run.open, run.sleeps, changed_runs[run] = 0, 0, true
  if run.deleted then erase_run(run) end
end

function timer_actions.call(id)
  local call = get_call(id)
  if not call or call.status ~= 'delayed' then return end
  if call.lane then return enqueue(call, true) end
  settle(call, 'done')
  if call.run.status == 'sleeping' then wake_run(call.run) end
end

local function save_run(run)
  if run.erased then return end
  if run.open == 0 then
    send(run.closer, 'news', run.id)
    run.turns, run.closer = nil, nil
  end
  if logged_runs[run] then wake(run, 'followers') end
  redis_call('HSET', key('journal', run.id), 'run', cjson.encode(run))
  if run.status == 'running' or run.status == 'sleeping' then return end
  -- Calls that outlive their body may still need the context.
  if run.open == 0 or run.over then redis_call('DEL', key('secrets', run.id)) end
  if run.status == 'abandoned' then return end
  if run.events then redis_call('PEXPIREAT', key('events', run.id), run.ended + KEEP_EVENTS) end
  if not run.thread then
    local expiry = run.ended + (run.events and KEEP_EVENTS or KEEP_UNSAVED)
    redis_call('PEXPIREAT', key('journal', run.id), expiry)
    redis_call('PEXPIREAT', blobs_key(run), expiry)
  end
end
