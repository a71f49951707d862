-- Attempts.

-- This records an outcome, frees the slot and tells the caller in one step, so that a crash cannot leave a caller
-- waiting for a result that exists. Only the call's current attempt records anything.
function commands.finish_attempt(fence, worker_id, verdict, payload, delay, hold)
  local worker = Records.process(worker_id)
  if not worker then return end -- It has been reaped, and its attempts were put back then.
  local held = Slots.release(worker, fence)
  if verdict == 'returned' then return Calls.put_back_attempt(fence, 'returned') end
  -- A child of a pool runs one attempt at a time.
  if verdict == 'died' then return Calls.put_back_attempt(fence, 'lost', Processes.may_blame(worker) and 1) end
  if held and hold ~= '0' then Limits.hold_rates(held.shape.rules, now + hold) end
  local run, call = Runs.pass(fence)
  if not run then return end
  if call.lost_chunks and verdict == 'done' then Events.log(run, 'gap', '') end
  call.lost_chunks = nil
  if verdict ~= 'retry' and verdict ~= 'slept' then return Calls.settle(call, verdict, payload) end
  if call.stopping then return Calls.settle(call, 'cancelled') end
  if verdict == 'slept' then return Calls.suspend(call, payload) end
  Calls.retry(call, payload, delay)
end

function commands.give_up_slot(fence, refusals)
  commands.set_refusals(refusals)
  Slots.give_up(me, fence)
end

function commands.take_slot_back(fence, refusals)
  commands.set_refusals(refusals)
  Slots.take_back(me, fence)
end
