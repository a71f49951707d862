-- Cached results, and the calls that wait for an identical one.
--
-- A result depends on its arguments, and on whatever its call read of its surroundings: the context, `previous` and the
-- entries of the config. `reads` is always a sorted list of their names, joined by spaces.

Cache.ALL_SURROUNDINGS = 'configurable context'
local MOST_READ_LISTS = 16

function Cache.owner_of(key_space) return 'cache ' .. key_space end

function Cache.drop(key_space, entry)
  -- A clearing scans the fields, so it may name the blob's own.
  local blob = string.sub(entry, -5) == ':blob' and entry or entry .. ':blob'
  Objects.unname_field(Cache.owner_of(key_space), key('cache', key_space), blob)
  redis_call('HDEL', key('cache', key_space), entry, entry .. ':blob')
  redis_call('ZREM', key('cache_expiry', key_space), entry)
end

function on_timer.cache(key_space)
  local expiry = key('cache_expiry', key_space)
  for _, entry in ipairs(redis_call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', 0, page_size(BUDGET))) do
    spend(0.5)
    Cache.drop(key_space, entry)
  end
  local due = redis_call('ZRANGE', expiry, 0, 0, 'WITHSCORES')[2]
  if due then Timers.set('cache', key_space, tonumber(due)) end
end

local function store_entry(request, entry, payload, run)
  local cache = key('cache', request.key_space)
  Cache.drop(request.key_space, entry)
  -- A large result is a reference to a blob, which is kept beside it, since the thread that made it may go.
  if Blobs.is_reference(payload) then
    local record = Blobs.bundle(run, payload)
    Objects.name(Cache.owner_of(request.key_space), record)
    redis_call('HSET', cache, entry .. ':blob', record)
  end
  redis_call('HSET', cache, entry, payload)
  if request.ttl > 0 then
    redis_call('ZADD', key('cache_expiry', request.key_space), now + request.ttl, entry)
    Timers.set_no_later_than('cache', request.key_space, now + request.ttl)
  end
end

local function load_entry(request, entry, run)
  local cache = key('cache', request.key_space)
  local payload = redis_call('HGET', cache, entry)
  if not payload then return nil end
  local due = tonumber(redis_call('ZSCORE', key('cache_expiry', request.key_space), entry))
  if due and due <= now then return nil end
  if Blobs.is_reference(payload) then
    Blobs.adopt(run, payload, function() return redis_call('HGET', cache, entry .. ':blob') end)
  end
  return payload
end

function Cache.merge_reads(reads, more)
  local seen, names = {}, {}
  for name in string.gmatch((reads or '') .. ' ' .. more, '%w+') do
    if not seen[name] then
      seen[name], names[#names + 1] = true, name
    end
  end
  table.sort(names)
  return table.concat(names, ' ')
end

-- This reads what `CacheRequest.encode` wrote.
function Cache.parse(text)
  local key_space, entry, ttl, rest = string.match(text, '^(%S+) (%S+) (%d+)(.*)$')
  local request =
    { key_space = key_space, entry = entry, ttl = tonumber(ttl), depth = string.match(rest, '^:%d+') or '' }
  if string.sub(rest, 1, 2) == ' |' then
    request.digests = {}
    for name, digest in string.gmatch(rest, '(%w+)=(%x+)') do
      request.digests[name] = digest
    end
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
  if not request.known_reads then
    request.known_reads = {}
    local text = request.digests and redis_call('HGET', key('cache', request.key_space), request.entry .. ':reads')
    for reads in string.gmatch(text or '', '[^,]+') do
      request.known_reads[#request.known_reads + 1] = reads
    end
  end
  return request.known_reads
end

-- `reader` is the call, or the run for its own body.
function Cache.put(request, payload, reader, run)
  if not request.digests then return store_entry(request, request.entry, payload, run) end
  local reads = reader.reads
  -- Each leg brings its own surroundings, so a result whose reads may span two of them belongs to neither.
  if reads and reader.born_in ~= run.resumes then return end
  store_entry(request, variant_of(request, reads or ''), payload, run)
  if not reads then return end
  local lists = { reads }
  for _, other in ipairs(known_reads(request)) do
    if other ~= reads and #lists < MOST_READ_LISTS then lists[#lists + 1] = other end
  end
  store_entry(request, request.entry .. ':reads', table.concat(lists, ','), run)
end

-- The result, and what was read for it.
function Cache.get(request, run)
  local digests = request.digests
  if not digests then return load_entry(request, request.entry, run) end
  local payload = load_entry(request, variant_of(request, ''), run)
  if payload then return payload end
  for _, reads in ipairs(known_reads(request)) do
    payload = load_entry(request, variant_of(request, reads), run)
    if payload then return payload, reads end
  end
  -- Format 1 did not record reads, so its results go only to callers that have nothing to be read.
  payload = not (digests.context or digests.configurable) and load_entry(request, request.entry, run)
  if payload then return payload, Cache.ALL_SURROUNDINGS end
end

-- A flight is a list of identical calls. The first is computing their result, and the others have joined it. A call
-- joins only those that are like it in all that is known to be read, or with a key_func those of its own depth.
local function flight_for(request)
  local reads = Cache.merge_reads('', table.concat(known_reads(request), ' '))
  return request.key_space .. ':' .. (reads == '' and request.entry or variant_of(request, reads)) .. request.depth
end

local function flight_of(call)
  if call.flight then return call.flight end
  local request = Cache.parse(call.cache) -- Format 1 did not keep the name.
  return request.key_space .. ':' .. request.entry .. request.depth
end

-- Give the call a cached result, or have it wait for an identical call, or else queue it.
function Cache.look_up(call, at_front)
  call.status, changed.calls[call] = 'joined', true
  -- Each hit may copy a large value, so even a batch of new calls can run out of budget.
  if work_left <= 0 then
    redis_call('RPUSH', key('lookups', 'later'), call.id)
    return Timers.carry_over('lookups', 'later')
  end
  local request = Cache.parse(call.cache)
  local payload, reads = Cache.get(request, call.run)
  if payload then
    call.cached, call.reads, call.cache, call.flight = true, reads, nil, nil
    return Calls.settle(call, 'done', payload)
  end
  call.flight = flight_for(request)
  if redis_call('RPUSH', key('flight', call.flight), call.id) == 1 then Queue.add(call, at_front) end
end

function on_timer.lookups(name)
  while work_left > 0 do
    local id = redis_call('LPOP', key('lookups', name))
    if not id then return end
    local call = Records.call(id)
    if call and call.status == 'joined' then Garbage.isolate(id, Cache.look_up, call, true) end
    spend(1.5)
  end
  Timers.carry_over('lookups', name)
end

-- Have the flight's first call that still waits compute the result. Those that have left are dropped only here.
function on_timer.flight(flight)
  while work_left > 0 do
    local id = redis_call('LINDEX', key('flight', flight), 0)
    if not id then return end
    local call = Records.call(id)
    if call and call.cache and flight_of(call) == flight then
      if call.status == 'joined' then Queue.add(call, true) end
      return
    end
    redis_call('LPOP', key('flight', flight))
    spend(0.5)
  end
  Timers.carry_over('flight', flight)
end

-- The call has settled. If it computed the result, those that joined it look again, and if it failed, one takes over.
function Cache.leave_flight(call)
  local flight, request = flight_of(call), Cache.parse(call.cache)
  call.cache, call.flight = nil, nil
  if call.status == 'done' then Cache.put(request, call.outcome, call, call.run) end
  if redis_call('LINDEX', key('flight', flight), 0) ~= call.id then return end
  redis_call('LPOP', key('flight', flight))
  if call.status ~= 'done' then return on_timer.flight(flight) end
  if redis_call('EXISTS', key('flight', flight)) == 1 then
    redis_call('RENAME', key('flight', flight), key('lookups', call.id))
    on_timer.lookups(call.id)
  end
end

-- For an audit of a call that has joined: the call that it waits for. If there is none, it looks again.
function Cache.leader_of(call)
  on_timer.flight(flight_of(call))
  local id = redis_call('LINDEX', key('flight', flight_of(call)), 0)
  if id then return Records.call(id) end
  Cache.look_up(call, true)
end
