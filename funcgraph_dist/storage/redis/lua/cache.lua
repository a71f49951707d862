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

local function store_entry(space, entry, payload, ttl, run)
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

local function load_entry(space, entry, run)
  local payload = redis_call('HGET', key('cache', space), entry)
  if not payload then return nil end
  if (tonumber(redis_call('ZSCORE', key('cache_expiry', space), entry)) or math.huge) <= now then return nil end
  if is_reference(payload) and redis_call('HEXISTS', blobs_key(run), payload) == 0 then
    redis_call('HSET', blobs_key(run), payload, redis_call('HGET', key('cache', space), entry .. ':blob'))
  end
  return payload
end

-- A result depends on its arguments, and on whatever its call read of its surroundings: the context, `previous` and the
-- entries of the config. `reads` is always a sorted list of their names, joined by spaces.
local ALL_SURROUNDINGS = 'configurable context'

local function merge_reads(reads, more)
  local seen, names = {}, {}
  for name in string.gmatch((reads or '') .. ' ' .. more, '%w+') do
    if not seen[name] then seen[name], names[#names + 1] = true, name end
  end
  table.sort(names)
  return table.concat(names, ' ')
end

-- A request is "space entry ttl", and then one of two things. With a key_func, which is the user's word on what the
-- result depends on, it is ":depth". Otherwise it is " |" and the digest of each surrounding, as " name=digest".
local function parse_cache(text)
  local space, entry, ttl, rest = string.match(text, '^(%S+) (%S+) (%d+)(.*)$')
  local request = { space = space, entry = entry, ttl = tonumber(ttl), depth = string.match(rest, '^:%d+') or '' }
  if string.sub(rest, 1, 2) == ' |' then
    request.digests = {}
    for name, digest in string.gmatch(rest, '(%w+)=(%x+)') do request.digests[name] = digest end
  end
  return request
end

-- The entry for callers whose surroundings are like this one's in all that was read.
local function variant_of(request, reads)
  if reads == '' then return request.entry .. ':all' end
  local facts = string.gsub(reads, '%w+', function(name) return name .. '=' .. (request.digests[name] or '') end)
  return request.entry .. ':' .. redis.sha1hex(facts)
end

-- Each list of reads that a result for these arguments has had. They differ if one read led to another.
local function known_reads(request)
  local lists = {}
  local text = request.digests and redis_call('HGET', key('cache', request.space), request.entry .. ':reads')
  for reads in string.gmatch(text or '', '[^,]+') do lists[#lists + 1] = reads end
  return lists
end

local MOST_READ_LISTS = 16

-- `reader` is the call, or the run for its own body. Each leg brings its own surroundings, so a result whose reads
-- may span two of them belongs to neither.
local function cache_put(request, payload, reader, run)
  local reads = reader.reads
  if reads and request.digests and reader.born_in ~= run.resumes then return end
  if not request.digests then return store_entry(request.space, request.entry, payload, request.ttl, run) end
  store_entry(request.space, variant_of(request, reads or ''), payload, request.ttl, run)
  if not reads then return end
  local lists = { reads }
  for _, other in ipairs(known_reads(request)) do
    if other ~= reads and #lists < MOST_READ_LISTS then lists[#lists + 1] = other end
  end
  store_entry(request.space, request.entry .. ':reads', table.concat(lists, ','), request.ttl, run)
end

-- The result, and what was read for it.
local function cache_get(request, run)
  local space, digests = request.space, request.digests
  if not digests then return load_entry(space, request.entry, run) end
  local payload = load_entry(space, variant_of(request, ''), run)
  if payload then return payload end
  for _, reads in ipairs(known_reads(request)) do
    payload = load_entry(space, variant_of(request, reads), run)
    if payload then return payload, reads end
  end
  -- Format 1 did not record reads, so its results go only to callers that have nothing to be read.
  payload = not (digests.context or digests.configurable) and load_entry(space, request.entry, run)
  if payload then return payload, ALL_SURROUNDINGS end
end

-- The name under which identical calls wait for one of them. They join only calls that are like them in all that is
-- known to be read; with a key_func, only calls of their own depth.
local function flight_for(request)
  local reads = merge_reads('', table.concat(known_reads(request), ' '))
  return request.space .. ':' .. (reads == '' and request.entry or variant_of(request, reads)) .. request.depth
end

local function flight_key(call)
  local request = not call.flight and parse_cache(call.cache) -- Format 1 did not keep the name.
  return key('flight', call.flight or request.space .. ':' .. request.entry .. request.depth)
end
