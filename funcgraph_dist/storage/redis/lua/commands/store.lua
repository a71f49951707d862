-- The store. An item's name is its namespace, two zero bytes and its key. In the hash, the name holds its value, and a
-- zero byte plus the name holds "created updated ttl due": two times in microseconds, then milliseconds (0 for never).
--
-- store_put:      ARGV space, name, ttl, value    Reply 'stored', 'full', or 'gone' if the space's lease has ended
-- store_delete:   ARGV space, name
-- store_refresh:  start the ttl of items afresh.  ARGV space, names
-- store_sweep:    delete a page of expired items. ARGV space    Reply 'more' or 'done'

do
  local function facts_of(space, name)
    return string.match(redis_call('HGET', key('store', space), '\0' .. name) or '', '^(%d+) (%d+) (%d+) (%d+)$')
  end

  -- The time before the key keeps a namespace's items in the order in which they were added.
  local function index_entry(name, created)
    local _, at = string.find(name, '\0\0', 1, true)
    return string.sub(name, 1, at) .. created .. string.sub(name, at + 1)
  end

  local function set_facts(space, name, created, updated, ttl)
    local due = ttl == '0' and 0 or now + ttl
    redis_call('HSET', key('store', space), '\0' .. name, string.format('%s %s %s %.0f', created, updated, ttl, due))
    if due == 0 then return redis_call('ZREM', key('store_expiry', space), name) end
    redis_call('ZADD', key('store_expiry', space), due, name)
  end

  function commands.store_delete(space, name)
    local created = facts_of(space, name)
    if created then redis_call('ZREM', key('store_index', space), index_entry(name, created)) end
    redis_call('HDEL', key('store', space), name, '\0' .. name)
    redis_call('ZREM', key('store_expiry', space), name)
  end

  function commands.store_sweep(space)
    local expired = redis_call('ZRANGEBYSCORE', key('store_expiry', space), '-inf', now, 'LIMIT', 0, 200)
    for _, name in ipairs(expired) do commands.store_delete(space, name) end
    local due = redis_call('ZRANGE', key('store_expiry', space), 0, 0, 'WITHSCORES')[2]
    if due then set_timer('store', space, tonumber(due)) else clear_timer('store', space) end
    return { #expired == 200 and 'more' or 'done' }
  end
  timer_actions.store = commands.store_sweep

  function commands.store_put(space, name, ttl, value)
    if out_of_memory then return { 'full' } end
    -- A task may outlive the InMemoryStore that it was given, and nothing would ever sweep what it wrote.
    local owner = string.match(space, '^(%w+)%.')
    if owner and redis_call('SISMEMBER', key('spaces', owner), space) == 0 then return { 'gone' } end

    local updated = string.format('%010d%06d', time[1], time[2])
    local created, _, _, due = facts_of(space, name)
    if not created or (due ~= '0' and tonumber(due) <= now) then
      commands.store_delete(space, name)
      created = updated
      redis_call('ZADD', key('store_index', space), 0, index_entry(name, created))
    end
    redis_call('HSET', key('store', space), name, value)
    set_facts(space, name, created, updated, ttl)
    if ttl ~= '0' then commands.store_sweep(space) end
    return { 'stored' }
  end

  function commands.store_refresh(space, ...)
    for _, name in ipairs({ ... }) do
      local created, updated, ttl, due = facts_of(space, name)
      if created and tonumber(due) > now then set_facts(space, name, created, updated, ttl) end
    end
  end
end
