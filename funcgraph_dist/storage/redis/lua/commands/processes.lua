-- tick:   renew the sender's lease, reap those that have lapsed and fire the timers that are due. Every process ticks,
--         so none of them is special. It comes first in its batch, before any record has changed in memory alone.
-- keep_alive:  only renew; sent for a worker by its keeper.
--         ARGV '1' if the worker has stopped reading its jobs, then the fences of those it has not begun, joined by spaces
-- mark_stopping: the keeper saw its worker being told to stop, so its death will be no call's fault.
-- report_death:  the keeper saw its worker die, so nobody need wait for the lease.
-- leave:  the sender is exiting.

function commands.tick()
  local clock = renew(me)
  local due = redis_call('ZRANGEBYSCORE', key('timers'), '-inf', now, 'LIMIT', 0, 500)
  for _, timer in ipairs(due) do
    redis_call('ZREM', key('timers'), timer)
    local action, subject = string.match(timer, '^(%S+) (.*)$')
    isolate(timer, timer_actions[action], subject)
  end
  end_reservation(me)
  reap_lapsed(clock)
  fail_strays(clock)
  soonest_timer = tonumber(redis_call('ZRANGE', key('timers'), 0, 0, 'WITHSCORES')[2])
end

function commands.keep_alive(stuck, unbegun)
  renew(me)
  if stuck and (stuck == '1') ~= (me.stuck or false) then
    me.stuck, me.freed, changed_processes[me] = stuck == '1' or nil, true, true
  end
  for fence in string.gmatch(unbegun or '', '%S+') do take_back(me, fence) end
end

function commands.mark_stopping() me.stopping, changed_processes[me] = true, true end

function commands.report_death() reap(me) end

function commands.leave()
  me.stopping = true
  reap(me)
  clear_timer('sweep', me.id)
  timer_actions.sweep(me.id)
  redis_call('DEL', key('reply', me.id))
end

-- offer_slots: offer the sender's slots to queues, in place of what it offered before for the same kinds of slot.
--
-- ARGV   JSON: name, slots by kind, queues; for a worker also `worker`, which holds facts for people to read

function commands.offer_slots(text)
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

-- add_known_task: add a task to those that the sender can run.
function commands.add_known_task(task)
  redis_call('SADD', key('knows', me.id), task)
  me.freed, changed_processes[me] = true, true
end
