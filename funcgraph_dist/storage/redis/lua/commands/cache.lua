-- The cache, for bodies; calls use it inside `submit` and `finish`.

-- note_reads: the function has read these surroundings, itself or through a call. It is recorded at once, since a
-- replay would not read again what a finished nested entrypoint or graph node did.
commands.note_reads = fenced(function(_, fence, names)
  local reader = mark_changed(fence)
  reader.reads = merge_reads(reader.reads, names)
end)

-- cache_get replies 'read', and for a hit the result and what was read for it.
commands.cache_get = fenced(function(run, _, request)
  local payload, reads = cache_get(parse_cache(request), run)
  return { 'read', payload, payload and (reads or '') }
end)

commands.cache_put = fenced(function(run, fence, request, payload)
  cache_put(parse_cache(request), payload, mark_changed(fence), run)
end)

commands.cache_drop = cache_drop

function commands.cache_clear(space) redis_call('UNLINK', key('cache', space), key('cache_expiry', space)) end
