-- vacate: an attempt waits for a child, so its slot and permits go to others.
-- reseat: it is ready to go on. If it has gates, it waits for the message 'seated'.
--
-- ARGV   fence, floors: JSON of the calls that the sender does not take now ('' for none); see `Jobs.floors`

function verbs.set_floors(floors)
  me.floors, me.freed, changed_processes[me] = floors ~= '' and cjson.decode(floors) or {}, true, true
  me.stopping = me.stopping or me.floors.stopping
end

function verbs.vacate(fence, floors)
  verbs.set_floors(floors)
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

function verbs.reseat(fence, floors)
  verbs.set_floors(floors)
  local closed, waits = reseat(me, fence)
  if closed then
    redis_call('RPUSH', key('wakers', closed), me.id .. ' ' .. fence)
  elseif waits then
    send(me.id, 'seated', fence)
  end
end
