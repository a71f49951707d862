-- submit: record a call and queue it, or wait for one that an earlier attempt of the caller recorded.
--
-- ARGV   fence, the call's name, its spec ('' if it is recorded already), its lane, its cache entry ('' if none);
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
  call.lane, call.cache = lane, cache ~= '' and cache or nil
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
  end
  if call.started then
    archive(call, call.fault or call.status, call.outcome or redis_call('HGET', key('journal', run.id), name .. ':outcome'))
  end
  if call.status ~= 'paused' then call.failures = nil end
  call.status, call.fault, call.order, call.outcome, call.ended, call.deaths = nil, nil, nil, nil, nil, nil
  call.retrying = retrying == '1' or nil
  start(call, lane, cache)
end)
