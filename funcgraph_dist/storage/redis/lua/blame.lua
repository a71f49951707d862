-- Finding the call that kills its workers, without failing its neighbours.
--
-- Only a call that dies alone is blamed, and not before its third death. From its second on, it is a suspect and has a
-- crowd: the most attempts that may run on a worker while it does, itself included. Each death halves that, which
-- soon parts a call that kills from its neighbours, and barely slows the others.

-- Count a death against a call that was one of `running` attempts on its worker. Returns whether it is to blame.
function Blame.count_death(call, running)
  call.deaths = (call.deaths or 0) + 1
  call.lasted = math.max(call.lasted or 0, now - call.started)
  if running == 1 then return call.deaths >= 3 end
  if call.deaths >= 2 then call.crowd = math.min(call.crowd or running, math.ceil(running / 2)) end
  return false
end

function Blame.forget(call)
  call.deaths, call.losses, call.lasted, call.crowd, call.blamed_in = nil, nil, nil, nil, nil
end

-- A process counts its running suspects by their crowds. Any attempt that ends may make room for one of any kind.
function Blame.count_running(process, group, change)
  if group.crowd then
    local crowds, name = process.crowds or {}, tostring(group.crowd)
    local suspects = (crowds[name] or 0) + change
    crowds[name] = suspects > 0 and suspects or nil
    process.crowds, process.has_had_suspects = next(crowds) and crowds or nil, true
  end
  if change < 0 then Slots.review(process) end
end

-- Whether one more attempt keeps every suspect, this one included, within its crowd.
function Blame.has_room(process, group)
  if not (group.crowd or process.crowds or process.reserved) then return true end
  local own, running = group.crowd or math.huge, process.running or 0
  if process.reserved and own > process.reserved then return false end
  for crowd in pairs(process.crowds or {}) do
    if running >= tonumber(crowd) then return false end
  end
  return running < own
end

function Blame.begin_trial(process, call)
  process.reserved, process.reserved_at = nil, nil
  local length = math.max(3 * process.lease, 1.5 * (call.lasted or 0))
  Timers.set('trial', process.id .. ' ' .. Calls.fence_of(call), now + length)
end

-- A suspect that has far outlived its earlier attempts is probably innocent, and no longer keeps others away.
function on_timer.trial(subject)
  local process_id, fence = string.match(subject, '(%S+) (%S+)')
  local process = Records.process(process_id)
  local held = process and Slots.held(process, fence)
  if held then Slots.change_shape(process, fence, held, Lanes.shape(string.match(held.shape.text, '{.*'))) end
end

local function is_reserved(process, group) return process.reserved and Admission.is_willing(process, group) end

local function may_be_reserved(process, group)
  local has_rested = now > (process.reserved_at or 0) + 6 * process.lease
  return has_rested and (process.running or 0) >= group.crowd and Admission.is_willing(process, group)
end

-- A busy fleet would never be quiet enough for a suspect, so one worker takes nothing else until it is. Its attempts
-- may last for hours, though, so it holds out for three leases, and then works as usual for as long again.
function Blame.reserve_worker(group)
  for _, name in ipairs(Crews.serving(group)) do
    if Slots.find(name, is_reserved, group) then return end
    local process = Slots.find(name, may_be_reserved, group)
    if process then
      process.reserved, process.reserved_at, changed.processes[process] = group.crowd, now, true
      return
    end
  end
end

-- The suspect may have gone to another worker, or have been cancelled.
function Blame.review_reservation(process)
  if not process.reserved then return end
  local is_quiet = (process.running or 0) < process.reserved
  if is_quiet then process.reserved_at = nil end
  if is_quiet or now > process.reserved_at + 3 * process.lease then
    process.reserved = nil
    Slots.review(process)
  end
end
