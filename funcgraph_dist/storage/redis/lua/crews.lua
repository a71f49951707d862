-- Crews: the workers that serve the same queues and have the same tasks.
--
-- Free workers and waiting groups are both listed by crew. So the cost of a call depends neither on how many workers
-- there are, nor on how many queues each serves. A process's local calls have a crew of one, named as their queue is.

local function local_crew(process) return '@' .. process.id end

-- The name under which one kind of a crew's slots is listed.
function Crews.slots_of(process, kind)
  local crew = string.sub(kind, 1, 5) == 'local' and local_crew(process) or process.crew
  return crew and crew .. ':' .. kind
end

-- The names of the slots that could run the group's calls.
function Crews.serving(group)
  if not group.serving then
    local crews = group.is_local and { group.queue }
      or redis_call('SINTER', key('crews_on', group.queue), key('crews_with', group.task))
    for index, crew in ipairs(crews) do
      crews[index] = crew .. ':' .. group.kind
    end
    group.serving = crews
  end
  return group.serving
end

-- Some worker on the queue, if it has any.
function Crews.any_worker_on(queue)
  local crew = redis_call('SRANDMEMBER', key('crews_on', queue))
  local id = crew and redis_call('SRANDMEMBER', key('crew', crew))
  return id and Records.process(id)
end

local function index_crew(crew, offer, command)
  for _, queue in ipairs(offer.queues) do
    redis_call(command, key('crews_on', queue), crew)
  end
  for _, task in ipairs(offer.tasks) do
    redis_call(command, key('crews_with', task), crew)
  end
  spend((#offer.queues + #offer.tasks) / 10)
  for _, group in pairs(loaded.groups) do
    group.serving = nil
  end
end

function Crews.leave(process)
  local crew = process.crew
  if not crew then return end
  for _, kind in ipairs({ 'sync', 'async' }) do
    Slots.unlist(process, kind)
  end
  process.crew = nil
  redis_call('SREM', key('crew', crew), process.id)
  if redis_call('EXISTS', key('crew', crew)) == 1 then return end
  local offer = redis_call('HGET', key('crews'), crew)
  if offer then index_crew(crew, cjson.decode(offer), 'SREM') end
  redis_call('HDEL', key('crews'), crew)
  redis_call('UNLINK', key('ready', crew .. ':sync'), key('ready', crew .. ':async'))
end

-- `offer` is JSON of the queues and the tasks.
function Crews.join(process, offer)
  local crew = string.sub(redis.sha1hex(offer), 1, 16)
  if crew == process.crew then return end
  Crews.leave(process)
  process.crew = crew
  redis_call('SADD', key('crew', crew), process.id)
  if redis_call('HSETNX', key('crews'), crew, offer) == 1 then
    index_crew(crew, cjson.decode(offer), 'SADD')
    on_timer.relist_groups('0')
  end
end
