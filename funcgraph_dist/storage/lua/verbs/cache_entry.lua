-- The cache, for bodies; calls use it inside `submit` and `finish`.

verbs.cache_get = fenced(function(run, _, space, entry) return { 'read', cache_get(space, entry, run) } end)

verbs.cache_put = fenced(function(run, _, space, entry, ttl, payload) cache_put(space, entry, payload, tonumber(ttl), run) end)

verbs.cache_drop = cache_drop

function verbs.cache_clear(space) redis_call('UNLINK', key('cache', space), key('cache_expiry', space)) end
