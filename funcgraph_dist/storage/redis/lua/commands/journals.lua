-- The plain writes to a run. Each takes a fence first, and writes nothing for a stale one.

commands.put_field = fenced(function(run, _, field, value) redis_call('HSET', key('journal', run.id), field, value) end)

commands.delete_field = fenced(function(run, _, field) redis_call('HDEL', key('journal', run.id), field) end)

-- append_record: add a record that is not a call, such as a question, to a caller's records.
commands.append_record = fenced(function(run, _, name, spec)
  extend_scope(run, name)
  redis_call('HSET', key('journal', run.id), name, spec)
end)

commands.put_secret = fenced(function(run, _, field, value) redis_call('HSET', key('secrets', run.id), field, value) end)

commands.put_blob = fenced(function(run, _, reference, value) redis_call('HSETNX', blobs_key(run), reference, value) end)

-- put_thread_field: set a field of the run's thread, for a nested entrypoint that keeps its own `previous`.
commands.put_thread_field = fenced(function(run, _, field, value) redis_call('HSET', key('thread', run.thread), field, value) end)

-- put_checkpoint: add a checkpoint to the thread's history and make it the head.
commands.put_checkpoint = fenced(function(run, _, number, value)
  redis_call('HSET', key('thread', run.thread), number, value, 'head', number, 'count', number + 1)
end)

-- log_event: log an event. A full Redis takes no chunk: its writer is stopped. Should the writer end well
-- before it hears of that, its result is kept, and readers are told of the gap.
--
-- ARGV   fence, the stream's mode, the superstep, the payload; for a large chunk, also its reference and its value
commands.log_event = fenced(function(run, fence, kind, subject, payload, reference, value)
  local is_chunk = kind == 'custom' or kind == 'messages'
  if is_chunk and out_of_memory then
    mark_changed(fence).lost_chunks = true
    return send(me.id, 'stop', fence, 'full')
  end
  if reference then redis_call('HSETNX', blobs_key(run), reference, value) end
  if run.relay and is_chunk then send(run.owner, 'chunk', run.id, kind, payload) end
  log(run, kind, subject, payload)
end)

-- start_logging: log events from now on, if the run did not. Replies 'kept' and how many there are so far.
commands.start_logging = fenced(function(run)
  run.events, changed_runs[run] = run.events or 0, true
  return { 'kept', run.events }
end)
