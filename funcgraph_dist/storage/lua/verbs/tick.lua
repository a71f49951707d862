-- tick:   renew the sender's lease, reap those that have lapsed and fire the timers that are due. Every process ticks,
--         so none of them is special. It comes first in its batch, before any record has changed in memory alone.
-- renew:  only renew; sent for a worker by its keeper.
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
  reap_lapsed(clock)
  fail_strays(clock)
  soonest_timer = tonumber(redis_call('ZRANGE', key('timers'), 0, 0, 'WITHSCORES')[2])
end

function verbs.renew() renew(me) end

function verbs.lapse() reap(me) end

function verbs.leave()
  reap(me)
  clear_timer('sweep', me.id)
  timer_actions.sweep(me.id)
  redis_call('DEL', key('reply', me.id))
end
