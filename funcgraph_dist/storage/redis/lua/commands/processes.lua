-- Processes. `commands.py` says what each command in this folder is for.

-- Every process ticks, so none of them is special.
function commands.tick()
  Processes.renew(me)
  Blame.review_reservation(me)
  Processes.survey()
  Timers.fire_due()
  Timers.look_ahead()
end

-- Without arguments, it only renews the lease.
function commands.keep_alive(stuck, unbegun)
  Processes.renew(me)
  if stuck and (stuck == '1') ~= (me.stuck or false) then
    me.stuck = stuck == '1' or nil
    Slots.review(me)
  end
  -- The keeper names them again at its next renewal, so those that are left over can wait.
  for fence in string.gmatch(unbegun or '', '%S+') do
    if work_left <= -BUDGET then break end
    spend(1)
    Slots.release(me, fence)
    Calls.put_back_attempt(fence, 'returned')
  end
end

function commands.mark_stopping()
  me.stopping, changed.processes[me] = true, true
end

function commands.report_death() Processes.reap(me) end

function commands.leave()
  me.stopping = true
  Processes.reap(me)
  Timers.clear('sweep', me.id)
  on_timer.sweep(me.id)
  redis_call('DEL', key('batch', me.id), key('reply', me.id))
end

function commands.offer_worker_slots(name, sync_slots, async_slots, offer, facts)
  me.name, me.worker = name, cjson.decode(facts)
  me.slots.sync, me.slots.async = tonumber(sync_slots), tonumber(async_slots)
  Crews.join(me, offer)
  Slots.review(me)
end

function commands.offer_local_slots(sync_slots, async_slots)
  me.name = me.name or 'local'
  me.slots['local'], me.slots['local-async'] = tonumber(sync_slots), tonumber(async_slots)
  Slots.review(me)
end

function commands.set_refusals(text)
  if text == '' and not me.refusals then return end
  me.refusals = text ~= '' and cjson.decode(text) or nil
  if me.refusals and me.refusals.least_depth then me.stopping = true end
  Slots.review(me)
end
