-- Calls.

-- A caller that is replayed makes a recorded call again. Returns whether the call has to start afresh. If not, the
-- caller gets its outcome, now or when there is one. A call that is done never starts again.
local function must_restart(call, rejected_order, is_retry, lane)
  call.waiter, call.stopping, changed.calls[call] = me.id, nil, true
  if OPEN[call.status] then
    if call.lane == lane or not call.lane or not Lanes.shape(call.lane).group.is_local then return false end
    Calls.cancel(call) -- It was local to a process that has lost the run.
    return true
  end
  if call.status == 'done' or call.order ~= rejected_order then
    Messages.outcome(me.id, call)
    return false
  end
  -- It was blamed for killing workers in this same leg, and its caller died before it could see that. So the caller is
  -- given the failure, since to run the call again would kill workers for ever.
  if call.fault == 'lost' and call.blamed_in == call.run.leg and not is_retry then
    Calls.announce(call, me.id)
    return false
  end
  return true
end

local function clear_outcome(call, is_retry)
  if call.started then Calls.archive(call, call.fault or call.status, Records.outcome_of(call)) end
  if call.status ~= 'paused' then call.failures = nil end
  if call.status ~= 'cancelled' then Blame.forget(call) end
  call.status, call.fault, call.order, call.outcome, call.ended = nil, nil, nil, nil, nil
  call.retrying = is_retry or nil
end

-- The call, if it is to start. An empty spec says that it is recorded already.
local function call_to_start(run, fence, name, spec, rejected_order, is_retry, lane)
  if out_of_memory then return Messages.stop(me.id, fence, 'full') end
  local call
  if spec ~= '' then
    Records.extend_scope(run, name)
    call = Records.new_call(run, name, spec)
  else
    call = Records.call(run.id .. '-' .. name)
    if not call then return Messages.stop(me.id, fence, 'gone') end
    if not must_restart(call, tonumber(rejected_order), is_retry == '1', lane) then return nil end
    clear_outcome(call, is_retry == '1')
  end
  call.waiter = me.id
  return call
end

commands.submit_call = Runs.fenced(
  function(run, fence, name, spec, rejected_order, is_retry, lane, costs, overrides, cache, watch)
    local call = call_to_start(run, fence, name, spec, rejected_order, is_retry, lane)
    if not call then return end
    local is_watched = watch == '1' or string.find(cache, ' |', 1, true) ~= nil
    -- Nobody saw what its earlier attempts read.
    if is_watched and call.attempt > 0 and not call.watched then
      call.reads = Cache.merge_reads(call.reads, Cache.ALL_SURROUNDINGS)
    end
    call.lane, call.watched = lane, is_watched or nil
    call.costs = costs ~= '' and cjson.decode(costs) or nil
    call.overrides = overrides ~= '' and overrides or nil
    call.cache = cache ~= '' and cache or nil
    Calls.begin_task(call)
  end
)

commands.submit_sleep = Runs.fenced(function(run, fence, name, spec, rejected_order, is_retry, milliseconds)
  local call = call_to_start(run, fence, name, spec, rejected_order, is_retry)
  if call then Calls.begin_sleep(call, milliseconds) end
end)

commands.settle_nested = Runs.fenced(function(run, _, name, status, payload)
  local call = Records.call(run.id .. '-' .. name) or Records.new_call(run, name)
  call.status, call.outcome, call.ended = status, payload, now
  Calls.announce(call, me.id)
end)

-- A call that has not started never does. An attempt that finishes regardless still records its result, which may have
-- cost money.
commands.withdraw_call = Runs.fenced(function(run, _, name, stop_if_running)
  local call = Records.call(run.id .. '-' .. name)
  if not call or not OPEN[call.status] then return end
  if call.status ~= 'running' then return Calls.settle(call, 'cancelled') end
  if stop_if_running == '1' then
    call.stopping, changed.calls[call] = true, true
    Messages.stop(call.worker, Calls.fence_of(call), 'withdrawn')
  end
end)

-- It fails the call, since a caller that finds one cancelled sends it again.
function commands.revoke_call(id)
  local call = Records.call(id)
  if not call or not OPEN[call.status] or call.run.over then return { '' } end
  local fence = call.status == 'running' and Calls.fence_of(call)
  if fence then Messages.stop(call.worker, fence, 'cancelled') end
  Calls.settle(call, 'failed', nil, 'revoked')
  return { fence or '' }
end

-- A page of the groups is looked at again until none of the queue's calls are left in it.
function commands.purge_queue(queue, cursor)
  local page = redis_call('HSCAN', key('groups'), cursor, 'COUNT', BUDGET)
  for at = 1, #page[2], 2 do
    local readable, group = pcall(Lanes.group, page[2][at])
    local failed = readable and group.queue == queue and Queue.drain(group, 'purged') or 0
    if failed > 0 then return { failed, cursor } end
  end
  return { 0, page[1] ~= '0' and page[1] or nil }
end

-- The sender asks again if no answer comes. An empty answer says that the body will not be back.
function commands.ask_policy(run_id, name, ticket, question)
  local run = Records.run(run_id)
  local call = run and (name ~= '' and Records.call(run_id .. '-' .. name) or Runs.body_of(run))
  if not run or not UNENDED[run.status] or call and not OPEN[call.status] then
    return Messages.policy_answered(me.id, ticket, '')
  end
  Messages.policy_asked(call and call.worker or run.owner, ticket, question)
end

function commands.answer_policy(asker, ticket, answer) Messages.policy_answered(asker, ticket, answer) end
