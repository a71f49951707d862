-- open_run: make the sender the one writer of a thread, for a new run or for another leg of its latest one.
--
-- ARGV   run id, leg, thread ('' without a checkpointer), JSON options:
--          flow, kind   the entrypoint's identity, and the kind of slot that its body needs
--          events       whether to log events
--          expect       the leg that the sender read before it decided what to do; the thread must still be at it
--          base         the checkpoint to start from, if not the head
--          pending      the questions that stay unanswered
--          ttl, keep    ms after which to delete the thread: once its run has ended, and once it stopped unfinished
--          seize        take the thread even from a live coordinator; for runs that LangGraph decides who runs
--          relay        also send chunks to the coordinator, in order with outcomes
--          key, leased  an idempotency key; whether the thread's key space is leased
-- Reply  'opened', events so far, checkpoints so far, the checkpoint to start from ('' if none)
--        'repeated', run id, events before its leg    the idempotency key was used before; nothing written
--        'busy' | 'full'                              nothing written

function commands.open_run(id, leg, thread, text)
  local options = cjson.decode(text)
  local latest = thread ~= '' and latest_run(thread)
  local first = options.key and redis_call('HGET', key('thread', thread), 'key:' .. options.key)
  if first then return { 'repeated', string.match(first, '(%w+) (%d+)') } end
  if out_of_memory then
    -- A run without a thread does not wait for this reply. It must hear of this before its calls are refused as 'gone'.
    send(me.id, 'stop', id .. '-#' .. leg, 'full')
    return { 'full' }
  end
  if options.expect and options.expect ~= (latest and latest.leg or '') then return { 'busy' } end
  if latest and ACTIVE[latest.status] and (latest.carrier or not (options.seize or has_lapsed(latest.owner))) then
    return { 'busy' }
  end

  local run = latest
  if latest and latest.id == id then
    if ACTIVE[run.status] then dismiss_coordinator(run, 'superseded') end
    run.over, run.carrier, run.ended, run.fault = nil, nil, nil, nil
    run.resumes = (run.resumes or 0) + 1
    redis_call('PERSIST', key('events', id))
  else
    if latest then cancel_run(latest) end
    run = { id = id, flow = options.flow, kind = options.kind, made = now, open = 0, sleeps = 0, order = 0, events = options.events and 0 or nil }
    runs[id] = run
  end
  run.leg, run.leg_start, run.pending = leg, run.events, options.pending
  run.ttl, run.keep, run.relay = options.ttl, options.keep, options.relay
  local checkpoints, checkpoint = 0, ''
  if thread ~= '' then
    local state = redis_call('HMGET', key('thread', thread), 'count', 'head')
    if not run.thread then
      run.thread, run.base = thread, options.base or tonumber(state[2])
      index_run(run, '', true)
      redis_call('HSET', key('thread', thread), 'run', id)
      redis_call('RPUSH', key('runs', thread), id)
      if options.leased then redis_call('SADD', key('threads', string.match(thread, '^[^:]*')), thread) end
    end
    if options.key then redis_call('HSET', key('thread', thread), 'key:' .. options.key, id .. ' ' .. run.events) end
    clear_timer('thread', thread)
    checkpoints, checkpoint = state[1] or 0, run.base and redis_call('HGET', key('thread', thread), run.base) or ''
  end
  set_status(run, 'running')
  set_owner(run, me.id)
  return { 'opened', run.events or 0, checkpoints, checkpoint }
end

-- hand_over: give the leg that the sender has just opened to whichever worker takes its job.
--
-- ARGV   fence, the job's spec, its lane

commands.hand_over = fenced(function(run, _, spec, lane)
  set_owner(run, nil)
  run.carrier = '@' .. run.leg
  local carrier = new_call(run, run.carrier, spec)
  carrier.lane = lane
  enqueue(carrier)
end)

-- close_run: end a leg and free the thread.
--
-- ARGV   fence, status, outcome, the ids of its pending questions, the names of the sleeps it waits for (-1 to close
--        without waiting for open calls, as a failure always does)
-- Reply  'closed'
--        'open'   calls that nobody awaits are still open; nothing written. The sender gets news when they settle.

commands.close_run = fenced(function(run, _, status, outcome, waits, pending, sleeps)
  if run.open > 0 and waits == '1' then
    run.closer, changed_runs[run] = me.id, true
    return { 'open' }
  end
  local carrier = carrier_of(run)
  if status == 'sleeping' then
    archive(carrier, 'slept')
    carrier.status, carrier.deaths, carrier.crowd, changed_calls[carrier] = 'delayed', nil, nil, true
    set_status(run, status)
    for name in string.gmatch(sleeps, '%S+') do
      local sleep = get_call(run.id .. '-' .. name)
      if not sleep or sleep.status ~= 'delayed' then -- it ended while the body was unwinding
        wake_run(run)
        break
      end
    end
    return { 'closed' }
  end
  if run.lost_chunks and status ~= 'failed' then log(run, 'gap', '') end
  run.lost_chunks = nil
  if carrier then settle(carrier, 'done') end
  if status ~= 'failed' then run.pending = pending ~= '' and pending or nil end
  redis_call('HSET', key('journal', run.id), 'outcome', outcome)
  end_run(run, status)
  return { 'closed' }
end)

-- cancel_run: stop a run and all its calls, whoever coordinates it. A run that has ended keeps its outcome.
--
-- ARGV   run id
-- Reply  its status afterwards, or 'gone'

function commands.cancel_run(id)
  local run = get_run(id)
  if not run or run.deleted then return { 'gone' } end
  cancel_run(run)
  return { run.status }
end

-- follow_events:     send 'news' once, as soon as the run has more events than the sender has seen.
--             ARGV run id, events seen ('' to wait for the next, whatever its number)
-- await_end:  send 'news' once, when the run has ended or paused.
--             ARGV run id
-- need_run:       a task or body waits for another run. That run now ranks above the waiter's, so its calls are in lanes of
--             their own, which a worker that is full of such waiters still takes. Repeating this passes a rise along.
--             ARGV fence, run id

function commands.follow_events(id, seen)
  local run = get_run(id)
  if not run or seen ~= '' and (run.events or 0) > tonumber(seen) then return send(me.id, 'news', id) end
  run.followers = run.followers or {}
  run.followers[me.id], changed_runs[run] = true, true
end

function commands.await_end(id)
  local run = get_run(id)
  if not run or not ACTIVE[run.status] then return send(me.id, 'news', id) end
  run.awaiters = run.awaiters or {}
  run.awaiters[me.id], changed_runs[run] = true, true
end

commands.need_run = fenced(function(run, _, id)
  local needed, rank = get_run(id), (run.rank or 0) + 1
  if not needed or needed == run or (needed.rank or 0) >= rank then return end
  needed.rank, changed_runs[needed] = rank, true
  local carrier = carrier_of(needed)
  if carrier then promote(carrier) end
end)
