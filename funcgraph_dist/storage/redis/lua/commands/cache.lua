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

function commands.cache_clear(key_space)
  redis_call('UNLINK', key('cache', key_space))
  redis_call('UNLINK', key('cache_expiry', key_space))
end
