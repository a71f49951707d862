-- Runs.

local function is_busy(latest, options)
  if options.expect and options.expect ~= (latest and latest.leg or '') then return true end
  if not latest or not UNENDED[latest.status] then return false end
  return latest.carrier or not (options.seize or Processes.has_lapsed(latest.owner))
end

local function resume(run)
  if UNENDED[run.status] then Runs.dismiss_coordinator(run, 'superseded') end
  run.over, run.carrier, run.ended, run.fault = nil, nil, nil, nil
  run.resumes = (run.resumes or 0) + 1
  redis_call('PERSIST', key('events', run.id))
  return run
end

local function new_run(id, options)
  local run = { id = id, flow = options.flow, kind = options.kind, made = now, open = 0, sleeps = 0, order = 0 }
  run.events = options.events and 0 or nil
  loaded.runs[id] = run
  return run
end

-- Returns how many checkpoints the thread has, and the one that the run starts from.
local function take_thread(run, thread, options)
  local hash = key('thread', thread)
  local count, head = unpack(redis_call('HMGET', hash, 'count', 'head'))
  if not run.thread then
    run.thread, run.base, run.first = thread, options.base or tonumber(head), tonumber(count) or 0
    Runs.index(run, '', 'ZADD')
    redis_call('HSET', hash, 'run', run.id)
    redis_call('RPUSH', key('runs', thread), run.id)
    if options.leased then redis_call('SADD', key('threads', Threads.key_space_of(thread)), thread) end
  end
  if options.key then
    redis_call('HSET', hash, 'key:' .. options.key, run.id .. ' ' .. run.events)
    run.keys = run.keys or {}
    run.keys[#run.keys + 1] = options.key
  end
  Timers.clear('thread', thread)
  return count or 0, run.base and redis_call('HGET', hash, run.base) or ''
end

function commands.open_run(id, leg, thread, text)
  local options = cjson.decode(text)
  local first = options.key and redis_call('HGET', key('thread', thread), 'key:' .. options.key)
  if first then return { 'repeated', string.match(first, '(%w+) (%d+)') } end
  if out_of_memory then
    -- A run without a thread does not wait for this reply. It must hear of this before its calls are refused as 'gone'.
    Messages.stop(me.id, id .. '-#' .. leg, 'full')
    return { 'full' }
  end
  local latest = thread ~= '' and Threads.latest_run(thread)
  if is_busy(latest, options) then return { 'busy' } end
  if options.base and redis_call('HEXISTS', key('thread', thread), options.base) == 0 then return { 'no_base' } end
  local is_resume = latest and latest.id == id
  if latest and not is_resume then Runs.cancel(latest) end
  local run = is_resume and resume(latest) or new_run(id, options)
  run.leg, run.leg_start, run.pending = leg, run.events, options.pending
  run.ttl, run.keep, run.relay = options.ttl, options.keep, options.relay
  run.keep_runs = options.keep_runs
  run.tenant = options.tenant or run.tenant
  local checkpoints, base = 0, ''
  if thread ~= '' then
    checkpoints, base = take_thread(run, thread, options)
  end
  Runs.set_status(run, 'running')
  Runs.set_owner(run, me.id)
  return { 'opened', run.events or 0, checkpoints, base }
end

commands.hand_over = Runs.fenced(function(run, _, spec, lane)
  Runs.set_owner(run, nil)
  run.carrier = '@' .. run.leg
  local body = Records.new_call(run, run.carrier, spec)
  body.lane = lane
  Queue.add(body)
end)

local function fall_asleep(run, sleeps)
  local body = Runs.body_of(run)
  Calls.archive(body, 'slept')
  Blame.forget(body)
  body.status, body.waiting_since, changed.calls[body] = 'delayed', nil, true
  Runs.set_status(run, 'sleeping')
  -- A sleep may have ended while the body was unwinding.
  Calls.wait_for_sleeps(body, sleeps)
end

commands.close_run = Runs.fenced(function(run, _, status, outcome, waits_for_open_calls, questions, sleeps)
  if run.open > 0 and waits_for_open_calls == '1' then
    run.closer, changed.runs[run] = me.id, true
    return { 'open' }
  end
  if status == 'sleeping' then
    fall_asleep(run, sleeps)
    return { 'closed' }
  end
  if run.lost_chunks and status ~= 'failed' then Events.log(run, 'gap', '') end
  run.lost_chunks = nil
  local body = Runs.body_of(run)
  if body then Calls.settle(body, 'done') end
  if status ~= 'failed' then run.pending = questions ~= '' and questions or nil end
  redis_call('HSET', key('journal', run.id), 'outcome', outcome)
  Runs.finish(run, status)
  return { 'closed' }
end)

function commands.cancel_run(id)
  local run = Records.run(id)
  if run and not run.deleted then Runs.cancel(run) end
end

function commands.follow_events(id, seen)
  local run = Records.run(id)
  if not run or seen ~= '' and (run.events or 0) > tonumber(seen) then return Messages.news(me.id, id) end
  Events.ask_for_news(run, 'followers')
end

function commands.await_end(id)
  local run = Records.run(id)
  if not run or not UNENDED[run.status] then return Messages.news(me.id, id) end
  Events.ask_for_news(run, 'awaiters')
end

-- The needed run now ranks above the author's, so its calls are in groups of their own, which a worker that is full of
-- such waiters still takes. The author repeats this while it waits, which passes a rise along.
commands.need_run = Runs.fenced(function(run, _, id)
  local needed, rank = Records.run(id), (run.rank or 0) + 1
  if not needed or needed == run or (needed.rank or 0) >= rank then return end
  needed.rank, changed.runs[needed] = rank, true
  local body = Runs.body_of(needed)
  if body then Queue.promote(body) end
end)
