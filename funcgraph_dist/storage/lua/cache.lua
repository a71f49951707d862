-- Cached results. A large one is a reference to a blob, which is kept beside it, since the thread that made it may go.

local function is_reference(payload) return string.byte(payload) == 0xc1 end

local function cache_drop(space, entry)
  redis_call('HDEL', key('cache', space), entry, entry .. ':blob')
  redis_call('ZREM', key('cache_expiry', space), entry)
end

local function cache_prune(space)
  for _, entry in ipairs(redis_call('ZRANGEBYSCORE', key('cache_expiry', space), '-inf', now, 'LIMIT', 0, 100)) do
    cache_drop(space, entry)
  end
  local due = redis_call('ZRANGE', key('cache_expiry', space), 0, 0, 'WITHSCORES')[2]
  if due then set_timer('cache', space, tonumber(due)) end
end
timer_actions.cache = cache_prune

local function cache_put(space, entry, payload, ttl, run)
  cache_drop(space, entry)
  redis_call('HSET', key('cache', space), entry, payload)
  if is_reference(payload) then
    redis_call('HSET', key('cache', space), entry .. ':blob', redis_call('HGET', blobs_key(run), payload))
  end
  if ttl > 0 then
    redis_call('ZADD', key('cache_expiry', space), now + ttl, entry)
    cache_prune(space)
  end
end

local function cache_get(space, entry, run)
  local payload = redis_call('HGET', key('cache', space), entry)
  if not payload then return nil end
  if (tonumber(redis_call('ZSCORE', key('cache_expiry', space), entry)) or math.huge) <= now then return nil end
  if is_reference(payload) and redis_call('HEXISTS', blobs_key(run), payload) == 0 then
    redis_call('HSET', blobs_key(run), payload, redis_call('HGET', key('cache', space), entry .. ':blob'))
  end
  return payload
end

-- A call names its cache entry as "space entry ttl", and may add ":depth" to join only calls of its own depth.
local function cache_of(call)
  local space, entry, ttl, depth = string.match(call.cache, '^(%S+) (%S+) (%d+)(.*)$')
  return space, entry, tonumber(ttl), key('flight', space .. ':' .. entry .. depth)
end
