-- tick:   renew the sender's lease, reap those that have lapsed and fire the timers that are due. Every process ticks,
--         so none of them is special. It comes first in its batch, before any record has changed in memory alone.
-- renew:  only renew; sent for a worker by its keeper.
--         ARGV '1' if the worker has stopped reading its jobs, then the fences of those it has not begun, joined by spaces
-- stopping: the keeper saw its worker being told to stop, so its death will be no call's fault.
-- lapse:  the keeper saw its worker die, so nobody need wait for the lease.
-- leave:  the sender is exiting.

function verbs.tick()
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

function verbs.renew(stuck, unbegun)
  renew(me)
  if stuck and (stuck == '1') ~= (me.stuck or false) then
    me.stuck, me.freed, changed_processes[me] = stuck == '1' or nil, true, true
  end
  for fence in string.gmatch(unbegun or '', '%S+') do take_back(me, fence) end
end

function verbs.stopping() me.stopping, changed_processes[me] = true, true end

function verbs.lapse() reap(me) end

function verbs.leave()
  me.stopping = true
  reap(me)
  clear_timer('sweep', me.id)
  timer_actions.sweep(me.id)
  redis_call('DEL', key('reply', me.id))
end
