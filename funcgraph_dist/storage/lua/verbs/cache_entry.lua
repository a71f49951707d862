-- The cache, for bodies; calls use it inside `submit` and `finish`.

-- What has been read is kept on the attempt's call, or on the run for its own body.
local function reader_of(fence)
  local run, call = pass(fence)
  return call and not is_carrier(call) and call or run
end

-- note_reads: the function has read these surroundings, itself or through a call. It is recorded at once, since a
-- replay would not read again what a finished nested entrypoint or graph node did.
verbs.note_reads = fenced(function(run, fence, names)
  local reader = reader_of(fence)
  reader.reads, changed_runs[run] = merge_reads(reader.reads, names), true
  if reader ~= run then changed_calls[reader] = true end
end)

-- cache_get replies 'read', and for a hit the result and what was read for it.
verbs.cache_get = fenced(function(run, _, request)
  local payload, reads = cache_get(parse_cache(request), run)
  return { 'read', payload, payload and (reads or '') }
end)

verbs.cache_put = fenced(function(run, fence, request, payload)
  cache_put(parse_cache(request), payload, reader_of(fence).reads, run)
end)

verbs.cache_drop = cache_drop

function verbs.cache_clear(space) redis_call('UNLINK', key('cache', space), key('cache_expiry', space)) end
