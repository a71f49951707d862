-- Deleting threads and whole key spaces. A thread may have very many runs, so they go a page at a time.

function timer_actions.trash(name)
  local ids = redis_call('LPOP', key('trash', name), 200) or {}
  for _, id in ipairs(ids) do
    local run = get_run(id)
    if run then erase_run(run) end
  end
  if #ids == 200 then set_timer('trash', name, now) end
end

local function latest_run(thread)
  local id = redis_call('HGET', key('thread', thread), 'run')
  return id and get_run(id)
end

local function delete_thread(thread)
  local run = latest_run(thread)
  if run then
    cancel_run(run)
    redis_call('RENAME', key('runs', thread), key('trash', run.id))
    timer_actions.trash(run.id)
  end
  clear_timer('thread', thread)
  redis_call('UNLINK', key('thread', thread), key('blobs', thread))
  redis_call('SREM', key('threads', string.match(thread, '^[^:]*')), thread)
end
timer_actions.thread = delete_thread

function timer_actions.space(space)
  for _, name in ipairs({ 'cache', 'cache_expiry', 'store', 'store_index', 'store_expiry' }) do
    redis_call('UNLINK', key(name, space))
  end
  clear_timer('cache', space)
  clear_timer('store', space)
  local threads = redis_call('SPOP', key('threads', space), 100)
  for _, thread in ipairs(threads) do delete_thread(thread) end
  if #threads == 100 then set_timer('space', space, now) end
end
