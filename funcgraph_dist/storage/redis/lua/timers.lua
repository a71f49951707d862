-- Timers. Any process's tick fires those that are due, so there is no scheduler to run.
--
-- A timer's name is a kind, a space, and its subject. It calls `on_timer[kind](subject)`.

function Timers.set(kind, subject, due)
  redis_call('ZADD', key('timers'), due, kind .. ' ' .. subject)
  soonest_timer = math.min(soonest_timer or due, due)
end

-- This never puts off a timer that is already set.
function Timers.set_no_later_than(kind, subject, due)
  redis_call('ZADD', key('timers'), 'LT', due, kind .. ' ' .. subject)
  soonest_timer = math.min(soonest_timer or due, due)
end

function Timers.carry_over(kind, subject) Timers.set(kind, subject, now) end

function Timers.clear(kind, subject) redis_call('ZREM', key('timers'), kind .. ' ' .. subject) end

function Timers.fire_due()
  for _, timer in ipairs(redis_call('ZRANGEBYSCORE', key('timers'), '-inf', now, 'LIMIT', 0, BUDGET)) do
    if work_left <= 0 then break end
    spend(1)
    -- A timer that fired before this one may have cleared it.
    if redis_call('ZREM', key('timers'), timer) == 1 then
      local kind, subject = string.match(timer, '^(%S+) (.*)$')
      Garbage.isolate(timer, on_timer[kind], subject)
    end
  end
end

function Timers.look_ahead() soonest_timer = tonumber(redis_call('ZRANGE', key('timers'), 0, 0, 'WITHSCORES')[2]) end
