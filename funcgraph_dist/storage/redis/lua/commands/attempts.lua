-- finish_attempt: record an attempt's outcome, free its seat and tell its caller, in one step, so that a crash cannot leave a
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

function commands.finish_attempt(fence, worker_id, how, payload, wait)
  local worker = get_process(worker_id)
  if not worker then return end -- reaped, and its attempts were taken back with it
  if how == 'returned' then return take_back(worker, fence) end
  if how == 'died' then return take_back(worker, fence, 1) end
  release(worker, fence)
  local run, call = pass(fence)
  if not run then return end
  if call.lost_chunks and how == 'done' then log(run, 'gap', '') end
  call.lost_chunks = nil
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

-- give_up_slot: an attempt waits for a child, so its slot and permits go to others.
-- take_slot_back: it is ready to go on. If it has gates, it waits for the message 'slot_back'.
--
-- ARGV   fence, floors: JSON of the calls that the sender does not take now ('' for none); see `Jobs.floors`

function commands.set_refusals(floors)
  me.floors, me.freed, changed_processes[me] = floors ~= '' and cjson.decode(floors) or {}, true, true
  me.stopping = me.stopping or me.floors.stopping
end

function commands.give_up_slot(fence, floors)
  commands.set_refusals(floors)
  local is_running, number, lane = read_seat(me, fence)
  if not lane then return end
  if not is_running then
    -- It waits again before its permit has come back. Given one now, it would keep it from its child.
    for _, gate in ipairs(lane.gates) do redis_call('LREM', key('wakers', gate.name), 0, me.id .. ' ' .. fence) end
    return
  end
  occupy(me, lane, -1)
  write_seat(me, fence, false, number, lane)
end

function commands.take_slot_back(fence, floors)
  commands.set_refusals(floors)
  local closed, waits = reseat(me, fence)
  if closed then
    redis_call('RPUSH', key('wakers', closed), me.id .. ' ' .. fence)
  elseif waits then
    send(me.id, 'slot_back', fence)
  end
end
