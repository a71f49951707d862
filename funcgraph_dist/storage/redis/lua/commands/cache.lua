-- The cache. Calls use it inside `submit_call` and `finish_attempt`, so the getting and putting here is for bodies.

-- Reads are recorded at once, since a replay would not read again what a finished nested entrypoint or graph node did.
commands.note_reads = Runs.fenced(function(_, fence, names)
  local author = Runs.author_of(fence)
  author.reads = Cache.merge_reads(author.reads, names)
end)

commands.cache_get = Runs.fenced(function(run, _, request)
  local payload, reads = Cache.get(Cache.parse(request), run)
  return { 'read', payload, payload and (reads or '') }
end)

commands.cache_put = Runs.fenced(
  function(run, fence, request, payload) Cache.put(Cache.parse(request), payload, Runs.author_of(fence), run) end
)

commands.cache_drop = Cache.drop

function commands.cache_rename(key_space, entry, new_name)
  local cache, expiry = key('cache', key_space), key('cache_expiry', key_space)
  local payload, blob = unpack(redis_call('HMGET', cache, entry, entry .. ':blob'))
  if not payload or redis_call('HSETNX', cache, new_name, payload) == 0 then return end
  if blob then redis_call('HSET', cache, new_name .. ':blob', blob) end
  local due = redis_call('ZSCORE', expiry, entry)
  if due then redis_call('ZADD', expiry, due, new_name) end
  redis_call('HDEL', cache, entry, entry .. ':blob')
  redis_call('ZREM', expiry, entry)
end

function commands.cache_mark_keyed(key_space) redis_call('HSET', key('cache', key_space), 'keyed', '') end

function commands.cache_clear(key_space)
  redis_call('UNLINK', key('cache', key_space))
  Objects.delete_owner(Cache.owner_of(key_space))
  redis_call('UNLINK', key('cache_expiry', key_space))
end
