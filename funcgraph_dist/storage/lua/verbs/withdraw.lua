-- withdraw: the caller no longer wants a call. One that has not started never does.
--
-- ARGV   fence, the call's name, '1' to ask a running attempt to stop too
--
-- An attempt that finishes regardless still records its result, which may have cost money.

verbs.withdraw = fenced(function(run, _, name, running_too)
  local call = get_call(run.id .. '-' .. name)
  if not call or not OPEN[call.status] then return end
  if call.status ~= 'running' then return settle(call, 'cancelled') end
  if running_too == '1' then
    call.stopping, changed_calls[call] = true, true
    send(call.worker, 'stop', fence_of(call), 'withdrawn')
  end
end)
