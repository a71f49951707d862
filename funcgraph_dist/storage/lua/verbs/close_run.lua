-- close_run: end a leg and free the thread.
--
-- ARGV   fence, status, outcome, the ids of its pending questions, the names of the sleeps it waits for (-1 to close
--        without waiting for open calls, as a failure always does)
-- Reply  'closed'
--        'open'   calls that nobody awaits are still open; nothing written. The sender gets news when they settle.

verbs.close_run = fenced(function(run, _, status, outcome, pending, sleeps)
  if run.open > 0 and status ~= 'failed' and sleeps ~= '-1' then
    run.closer, changed_runs[run] = me.id, true
    return { 'open' }
  end
  local carrier = carrier_of(run)
  if status == 'sleeping' then
    archive(carrier, 'slept')
    carrier.status, carrier.deaths, carrier.crowd, changed_calls[carrier] = 'delayed', nil, nil, true
    set_status(run, status)
    for name in string.gmatch(sleeps, '%S+') do
      local sleep = get_call(run.id .. '-' .. name)
      if not sleep or sleep.status ~= 'delayed' then -- it ended while the body was unwinding
        wake_run(run)
        break
      end
    end
    return { 'closed' }
  end
  if carrier then settle(carrier, 'done') end
  if status ~= 'failed' then run.pending = pending ~= '' and pending or nil end
  redis_call('HSET', key('journal', run.id), 'outcome', outcome)
  end_run(run, status)
  return { 'closed' }
end)
