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

function verbs.open_run(id, leg, thread, text)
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
