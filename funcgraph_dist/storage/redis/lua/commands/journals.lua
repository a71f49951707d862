-- Journals. Each of these takes a fence first, and writes nothing for a stale one.

commands.put_field = Runs.fenced(
  function(run, _, field, value) redis_call('HSET', key('journal', run.id), field, value) end
)

commands.delete_field = Runs.fenced(function(run, _, field) redis_call('HDEL', key('journal', run.id), field) end)

commands.append_record = Runs.fenced(function(run, _, name, spec)
  Records.extend_scope(run, name)
  redis_call('HSET', key('journal', run.id), name, spec)
end)

commands.put_secret = Runs.fenced(
  function(run, _, field, value) redis_call('HSET', key('secrets', run.id), field, value) end
)

commands.put_blob = Runs.fenced(function(run, _, upload)
  if not Blobs.put(run, upload) then return RESEND end
end)

commands.hold_blob = Runs.fenced(function(run, _, reference) Blobs.put(run, reference) end)

commands.put_thread_field = Runs.fenced(function(run, _, field, value, references)
  local hash, one_reference = key('thread', run.thread), string.rep('.', 33)
  for reference in string.gmatch(references, one_reference) do
    local plan = assert(Blobs.plan(run.thread, reference), 'a value is gone')
    Blobs.hold(plan)
  end
  for reference in string.gmatch(redis_call('HGET', hash, 'holds:' .. field) or '', one_reference) do
    Blobs.release(run.thread, reference)
  end
  redis_call('HSET', hash, field, value, 'holds:' .. field, references)
end)

commands.put_checkpoint = Runs.fenced(
  function(run, _, number, data)
    redis_call('HSET', key('thread', run.thread), number, data, 'head', number, 'count', number + 1)
  end
)

-- A full Redis takes no chunk, and stops its author. Should that end well before it hears of this, its result is kept,
-- and readers are told of the gap.
commands.log_event = Runs.fenced(function(run, fence, mode, step, payload, upload)
  local is_chunk = mode == 'custom' or mode == 'messages'
  if is_chunk and out_of_memory then
    Runs.author_of(fence).lost_chunks = true
    return Messages.stop(me.id, fence, 'full')
  end
  if upload ~= '' and not Blobs.put(run, upload) then return RESEND end
  if is_chunk and run.relay then Messages.chunk(run, mode, payload) end
  Events.log(run, mode, step, payload)
end)

commands.start_logging = Runs.fenced(function(run)
  run.events, changed.runs[run] = run.events or 0, true
  return { 'logging', run.events }
end)
