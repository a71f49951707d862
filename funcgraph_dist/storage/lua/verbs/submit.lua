-- submit: record a call and queue it, or wait for one that an earlier attempt of the caller recorded.
--
-- ARGV   fence, the call's name, its spec ('' if it is recorded already), its lane, its cache request ('' if none), followed
--        by 'watch' if a cached caller needs to know what it reads;
--        for a sleep, '' and the ms to sleep in place of the last two;
--        for a recorded call also the order of the outcome that the caller rejects, and whether that is a retry
--
-- The outcome comes as a message. A call that is done is never queued again.

local function start(call, lane, cache)
  call.waiter = me.id
  if lane == '' then
    count_open(call, 1)
    return delay(call, call.due or now + cache)
  end
  local is_watched = string.find(cache, 'watch$') or string.find(cache, ' |', 1, true)
  if is_watched and call.attempt > 0 and not call.watched then -- Nobody saw what its earlier attempts read.
    call.reads = merge_reads(call.reads, ALL_SURROUNDINGS)
  end
  call.lane, call.cache, call.watched = lane, cache ~= '' and cache ~= 'watch' and cache or nil, is_watched and true
  log(call.run, 'call', call.name)
  begin_call(call)
end

verbs.submit = fenced(function(run, fence, name, spec, lane, cache, rejected, retrying)
  if out_of_memory then return send(me.id, 'stop', fence, 'full') end
  if spec ~= '' then
    extend_scope(run, name)
    return start(new_call(run, name, spec), lane, cache)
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
  start(call, lane, cache)
end)
