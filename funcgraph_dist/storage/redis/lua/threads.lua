-- Deleting threads and whole key spaces. Either may be very large, so they go a page at a time.

function Threads.key_space_of(thread) return string.match(thread, '^[^:]*') end

function Threads.latest_run(thread)
  local id = redis_call('HGET', key('thread', thread), 'run')
  return id and Records.run(id)
end

function on_timer.trash(name)
  for _, id in ipairs(redis_call('LPOP', key('trash', name), page_size(BUDGET)) or {}) do
    spend(1)
    local run = Records.run(id)
    if run then Runs.erase(run) end
    redis_call('UNLINK', key('holds', id))
  end
  if redis_call('EXISTS', key('trash', name)) == 1 then Timers.carry_over('trash', name) end
end

function Threads.delete(thread)
  local run = Threads.latest_run(thread)
  if run then
    Runs.cancel(run)
    redis_call('RENAME', key('runs', thread), key('trash', run.id))
    on_timer.trash(run.id)
  end
  Timers.clear('thread', thread)
  redis_call('UNLINK', key('thread', thread))
  Blobs.delete_owner(thread)
  redis_call('SREM', key('threads', Threads.key_space_of(thread)), thread)
end
on_timer.thread = Threads.delete

function Threads.delete_key_space(key_space)
  for _, name in ipairs({ 'cache', 'cache_expiry', 'store', 'store_index', 'store_expiry' }) do
    redis_call('UNLINK', key(name, key_space))
  end
  Objects.delete_owner(Cache.owner_of(key_space))
  Objects.delete_owner('store ' .. key_space)
  Timers.clear('cache', key_space)
  Timers.clear('store', key_space)
  while work_left > 0 do
    spend(2)
    local thread = redis_call('SPOP', key('threads', key_space))
    if not thread then return end
    Threads.delete(thread)
  end
  Timers.carry_over('space', key_space)
end
on_timer.space = Threads.delete_key_space
