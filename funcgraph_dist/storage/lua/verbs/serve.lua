-- serve: offer the sender's slots to queues, in place of what it offered before for the same kinds of slot.
--
-- ARGV   JSON: name, slots by kind, queues; for a worker also `worker`, which holds facts for people to read

function verbs.serve(text)
  local offer = cjson.decode(text)
  for pool, kind in pairs(me.pools) do
    if offer.slots[kind] then leave_pool(me, pool) end
  end
  for kind, slots in pairs(offer.slots) do
    me.slots[kind] = slots
    for _, queue in ipairs(offer.queues) do
      me.pools[kind .. ':' .. queue] = kind
      if offer.worker then redis_call('SADD', key('serving', queue), me.id) end
    end
  end
  if offer.worker or not me.worker then me.name, me.worker = offer.name, offer.worker end
  me.freed, changed_processes[me] = true, true
end

-- know: add a task to those that the sender can run.
function verbs.know(task)
  redis_call('SADD', key('knows', me.id), task)
  me.freed, changed_processes[me] = true, true
end
