-- vacate: an attempt waits for a child, so its slot and permits go to others.
-- reseat: it is ready to go on. If it has gates, it waits for the message 'seated'.
--
-- ARGV   fence, floors: JSON of the calls that the sender does not take now ('' for none); see `Jobs.floors`

function verbs.set_floors(floors)
  me.floors, me.freed, changed_processes[me] = floors ~= '' and cjson.decode(floors) or {}, true, true
end

function verbs.vacate(fence, floors)
  verbs.set_floors(floors)
  local seat = redis_call('HGET', key('held', me.id), fence)
  if not seat then return end
  local lane = get_lane(string.sub(seat, 2))
  if string.sub(seat, 1, 1) == 'w' then
    -- It waits again before its permit has come back. Given one now, it would keep it from its child.
    for _, gate in ipairs(lane.gates) do redis_call('LREM', key('wakers', gate.name), 0, me.id .. ' ' .. fence) end
    return
  end
  occupy(me, lane, -1)
  redis_call('HSET', key('held', me.id), fence, 'w' .. string.sub(seat, 2))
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
