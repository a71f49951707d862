-- Bringing what an older release stored up to this format. The first process of this release to connect does it.
--
-- Format 1 has the same journals, threads, caches and stores. Its queue and its processes were kept in other keys.

-- An older process would misread the new records, so it has to be gone first.
local function live_older_processes()
  local clock = redis_call('HMGET', key('clock'), 'lease', 'real')
  local lease_now = (tonumber(clock[1]) or 0) + now - (tonumber(clock[2]) or now)
  local names = {}
  for _, id in ipairs(redis_call('ZRANGEBYSCORE', key('leases'), lease_now, '+inf', 'LIMIT', 0, 10)) do
    local process = Records.process(id)
    names[#names + 1] = process and process.worker and process.name or 'a coordinator'
  end
  return names
end

local function delete_limits_of(text)
  for name in string.gmatch(text, '"name":(%b"")') do
    local readable, decoded = pcall(cjson.decode, name)
    if readable then redis_call('UNLINK', key('parked', decoded), key('wakers', decoded)) end
  end
end

local function retire(process)
  for pool in pairs(process.pools) do
    redis_call('UNLINK', key('free', pool), key('serving', string.match(pool, ':(.*)')))
  end
  for _, text in ipairs(redis_call('HVALS', key('held', process.id))) do
    delete_limits_of(text)
  end
  redis_call('UNLINK', key('knows', process.id))
  process.stopping = true
  Processes.reap(process)
end

local function upgrade_from_format_1()
  -- A process of format 1 that was only frozen reads this key as a hash before it writes anything, and so now fails.
  redis_call('SET', key('clock'), 'This namespace has been upgraded.')
  redis_call('UNLINK', key('gates'), key('strays'))
  for _, id in ipairs(redis_call('HKEYS', key('processes'))) do
    local process = Records.process(id)
    if process then Garbage.isolate(id, retire, process) end
  end
  Timers.carry_over('requeue', 'all')
  Timers.carry_over('abandoned', '0')
end

-- Format 1 set this timer for a rate, and the next for a backlog.
function on_timer.gate() end
function on_timer.pool() end

-- Move the queued calls, in their order, from the lanes of format 1.
function on_timer.requeue()
  while work_left > 0 do
    spend(2)
    local pool = redis_call('HKEYS', key('pools'))[1]
    if not pool then return end
    local text = redis_call('ZRANGE', key('lanes', pool), 0, 0)[1]
    local id = text and redis_call('ZPOPMIN', key('lane', text))[1]
    local call = id and Records.call(id)
    if call and call.status == 'queued' then
      call.waiting_since = call.queued
      Queue.add(call)
    elseif text and not id then
      redis_call('ZREM', key('lanes', pool), text)
      delete_limits_of(text)
    elseif not text then
      redis_call('HDEL', key('pools'), pool)
    end
  end
  Timers.carry_over('requeue', 'all')
end

-- Format 1 kept the context of an abandoned run for ever.
function on_timer.abandoned(offset)
  local ids = redis_call('ZRANGE', key('index', 'abandoned:'), offset, offset + 99)
  for _, id in ipairs(ids) do
    spend(1)
    local run = Records.run(id)
    if run then Runs.abandon(run) end
  end
  if #ids == 100 then Timers.carry_over('abandoned', tostring(offset + 100)) end
end

-- If the upgrade has to wait, this changes nothing and returns the names of the processes that it waits for.
function Upgrade.run()
  local stored = tonumber(redis_call('GET', key('format')))
  if stored == 1 then
    local names = live_older_processes()
    if #names > 0 then return table.concat(names, ', ') end
    upgrade_from_format_1()
  end
  if (stored or 0) < FORMAT then redis_call('SET', key('format'), FORMAT) end
end
