-- conclude: record how a nested entrypoint ended. It ran inside its caller, but takes its place in the order of outcomes.
--
-- ARGV   fence, its record's name, 'done' | 'failed' | 'paused', payload

verbs.conclude = fenced(function(run, _, name, status, outcome)
  local call = get_call(run.id .. '-' .. name) or new_call(run, name)
  run.order, changed_runs[run], changed_calls[call] = run.order + 1, true, true
  call.status, call.order, call.outcome, call.ended, call.waiter = status, run.order, outcome, now, me.id
  announce(call)
  call.waiter = nil
end)
