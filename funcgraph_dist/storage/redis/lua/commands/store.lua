-- The store. An item's name is its namespace, two zero bytes and its key. In the hash, the name holds its value, and a
-- zero byte plus the name holds "created updated ttl due": two times in microseconds, then milliseconds (0 for never).

local function facts_of(key_space, name)
  return string.match(redis_call('HGET', key('store', key_space), '\0' .. name) or '', '^(%d+) (%d+) (%d+) (%d+)$')
end

-- The time before the key keeps a namespace's items in the order in which they were added.
local function index_entry(name, created)
  local _, at = string.find(name, '\0\0', 1, true)
  return string.sub(name, 1, at) .. created .. string.sub(name, at + 1)
end

local function set_facts(key_space, name, created, updated, ttl)
  local due = ttl == '0' and 0 or now + ttl
  redis_call('HSET', key('store', key_space), '\0' .. name, string.format('%s %s %s %.0f', created, updated, ttl, due))
  if due == 0 then return redis_call('ZREM', key('store_expiry', key_space), name) end
  redis_call('ZADD', key('store_expiry', key_space), due, name)
end

function commands.store_delete(key_space, name)
  local created = facts_of(key_space, name)
  if created then redis_call('ZREM', key('store_index', key_space), index_entry(name, created)) end
  Objects.unname_field('store ' .. key_space, key('store', key_space), name)
  redis_call('HDEL', key('store', key_space), name, '\0' .. name)
  redis_call('ZREM', key('store_expiry', key_space), name)
end

function commands.store_sweep(key_space)
  local most = page_size(BUDGET)
  local expired = redis_call('ZRANGEBYSCORE', key('store_expiry', key_space), '-inf', now, 'LIMIT', 0, most)
  spend(#expired)
  for _, name in ipairs(expired) do
    commands.store_delete(key_space, name)
  end
  local due = redis_call('ZRANGE', key('store_expiry', key_space), 0, 0, 'WITHSCORES')[2]
  if due then
    Timers.set('store', key_space, tonumber(due))
  else
    Timers.clear('store', key_space)
  end
  return { #expired == most and 'more' or 'done' }
end
on_timer.store = commands.store_sweep

function commands.store_put(key_space, name, ttl, value)
  if out_of_memory then return { 'full' } end
  -- A task may outlive the InMemoryStore that it was given, and nothing would ever sweep what it wrote.
  local owner = string.match(key_space, '^(%w+)%.')
  if owner and redis_call('SISMEMBER', key('spaces', owner), key_space) == 0 then return { 'gone' } end

  Objects.name('store ' .. key_space, value)
  local updated = string.format('%010d%06d', time[1], time[2])
  local created, _, _, due = facts_of(key_space, name)
  if not created or (due ~= '0' and tonumber(due) <= now) then
    commands.store_delete(key_space, name)
    created = updated
    redis_call('ZADD', key('store_index', key_space), 0, index_entry(name, created))
  end
  Objects.unname_field('store ' .. key_space, key('store', key_space), name)
  redis_call('HSET', key('store', key_space), name, value)
  set_facts(key_space, name, created, updated, ttl)
  if ttl ~= '0' then Timers.set_no_later_than('store', key_space, now + ttl) end
  return { 'stored' }
end

function commands.store_refresh(key_space, ...)
  for _, name in ipairs({ ... }) do
    local created, updated, ttl, due = facts_of(key_space, name)
    if created and tonumber(due) > now then set_facts(key_space, name, created, updated, ttl) end
  end
end
