-- submit_call, submit_sleep: record a call and start it, or wait for one that an earlier attempt of its caller recorded.
-- The outcome comes as a message. A call that is done is never queued again.

local function submit(run, fence, name, spec, rejected, retrying, lane, start)
  if out_of_memory then return send(me.id, 'stop', fence, 'full') end
  if spec ~= '' then
    extend_scope(run, name)
    local call = new_call(run, name, spec)
    call.waiter = me.id
    return start(call)
  end

  local call = get_call(run.id .. '-' .. name)
  if not call then return send(me.id, 'stop', fence, 'gone') end
  call.waiter, call.stopping, changed_calls[call] = me.id, nil, true
  if OPEN[call.status] then
    if call.lane == lane or not call.lane or not get_lane(call.lane).private then return end
    cancel_call(call) -- it was local to a process that has lost the run
  elseif call.status == 'done' or call.order ~= tonumber(rejected) then
    return announce(call)
  elseif call.fault == 'lost' and call.blamed_in == run.leg and retrying ~= '1' then
    -- Its caller died with it, and is being replayed. To run it again would kill workers for ever.
    run.order, changed_runs[run] = run.order + 1, true
    call.order = run.order
    return announce(call)
  end
  if call.started then
    archive(call, call.fault or call.status, call.outcome or redis_call('HGET', key('journal', run.id), name .. ':outcome'))
  end
  if call.status ~= 'paused' then call.failures = nil end
  if call.status ~= 'cancelled' then call.deaths, call.crowd, call.blamed_in = nil, nil, nil end
  call.status, call.fault, call.order, call.outcome, call.ended = nil, nil, nil, nil, nil
  call.retrying = retrying == '1' or nil
  start(call)
end

commands.submit_call = fenced(function(run, fence, name, spec, rejected, retrying, lane, cache, watch)
  submit(run, fence, name, spec, rejected, retrying, lane, function(call)
    local is_watched = watch == '1' or string.find(cache, ' |', 1, true)
    if is_watched and call.attempt > 0 and not call.watched then -- Nobody saw what its earlier attempts read.
      call.reads = merge_reads(call.reads, ALL_SURROUNDINGS)
    end
    call.lane, call.cache, call.watched = lane, cache ~= '' and cache or nil, is_watched and true
    log(run, 'call', call.name)
    begin_call(call)
  end)
end)

commands.submit_sleep = fenced(function(run, fence, name, spec, rejected, retrying, milliseconds)
  submit(run, fence, name, spec, rejected, retrying, nil, function(call)
    count_open(call, 1)
    delay(call, call.due or now + milliseconds)
  end)
end)

-- settle_nested: record how a nested entrypoint ended. It ran inside its caller, but takes its place in the order of outcomes.
--
-- ARGV   fence, its record's name, 'done' | 'failed' | 'paused', payload

commands.settle_nested = fenced(function(run, _, name, status, outcome)
  local call = get_call(run.id .. '-' .. name) or new_call(run, name)
  run.order, changed_runs[run], changed_calls[call] = run.order + 1, true, true
  call.status, call.order, call.outcome, call.ended, call.waiter = status, run.order, outcome, now, me.id
  announce(call)
  call.waiter = nil
end)

-- withdraw_call: the caller no longer wants a call. One that has not started never does.
--
-- ARGV   fence, the call's name, '1' to ask a running attempt to stop too
--
-- An attempt that finishes regardless still records its result, which may have cost money.

commands.withdraw_call = fenced(function(run, _, name, running_too)
  local call = get_call(run.id .. '-' .. name)
  if not call or not OPEN[call.status] then return end
  if call.status ~= 'running' then return settle(call, 'cancelled') end
  if running_too == '1' then
    call.stopping, changed_calls[call] = true, true
    send(call.worker, 'stop', fence_of(call), 'withdrawn')
  end
end)

-- purge_queue: fail a page of a queue's waiting calls, so that their callers hear of it.
--
-- ARGV   queue
-- Reply  how many; 0 when the queue is empty

function commands.purge_queue(queue)
  for _, kind in ipairs({ 'sync', 'async' }) do
    for _, text in ipairs(redis_call('ZRANGE', key('lanes', kind .. ':' .. queue), 0, -1)) do
      local readable, lane = pcall(get_lane, text)
      local failed = readable and fail_lane(lane, 'purged') or 0
      if failed > 0 then return { failed } end
    end
  end
  return { 0 }
end

-- ask_policy: pass a question to the process that runs an entrypoint's body, since only it has the body's policies.
--
-- ARGV   run id, the call that the body runs in ('' for the run's own), ticket, question
-- The sender asks again if no answer comes. An empty answer means that the body will not be back.

function commands.ask_policy(run_id, name, ticket, question)
  local run = get_run(run_id)
  local holder = run and (name ~= '' and get_call(run_id .. '-' .. name) or carrier_of(run))
  if not run or not ACTIVE[run.status] or holder and not OPEN[holder.status] then return send(me.id, 'policy_answered', ticket) end
  send(holder and holder.worker or run.owner, 'policy_asked', ticket, me.id, question)
end

-- answer_policy: the answer.   ARGV the process that asked, ticket, answer
function commands.answer_policy(process_id, ticket, answer) send(process_id, 'policy_answered', ticket, answer) end
