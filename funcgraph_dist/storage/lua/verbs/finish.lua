-- finish: record an attempt's outcome, free its seat and tell its caller, in one step, so that a crash cannot leave a
-- caller waiting for a result that exists. Only the call's current attempt records anything.
--
-- ARGV   fence, the worker that was granted it (a pool's child reports for its parent), how it ended, payload, ms
--          'done' | 'failed' | 'paused'   the payload is the result, the error or the questions
--          'retry'                        it failed; try again after that many ms
--          'slept'                        it only waits for the sleeps that the payload names; run it again at the first
--          'cancelled'                    it was asked to stop, and did
--          'returned'                     it never started
--          'died'                         it took down the pool's child that ran it

local function first_waking(run, sleeps)
  local first = math.huge
  for name in string.gmatch(sleeps, '%S+') do
    local sleep = get_call(run.id .. '-' .. name)
    first = math.min(first, sleep and sleep.status == 'delayed' and sleep.due or now)
  end
  return first
end

function verbs.finish(fence, worker_id, how, payload, wait)
  local worker = get_process(worker_id)
  if not worker then return end -- reaped, and its attempts were taken back with it
  if how == 'returned' then return take_back(worker, fence) end
  if how == 'died' then return take_back(worker, fence, 1) end
  release(worker, fence)
  local run, call = pass(fence)
  if not run then return end
  if how ~= 'retry' and how ~= 'slept' then return settle(call, how, payload) end
  if call.stopping then return settle(call, 'cancelled') end
  if how == 'slept' then
    archive(call, how)
    call.retrying = nil
    return delay(call, first_waking(run, payload))
  end
  archive(call, 'failed', payload)
  count(get_lane(call.lane).task, 'retry')
  log(run, 'retry', call.name)
  call.failures, call.retrying = (call.failures or 0) + 1, true
  delay(call, now + wait)
end
