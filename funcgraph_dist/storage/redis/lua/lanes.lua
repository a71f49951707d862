-- The names under which calls wait. `lanes.py` describes the same things to Python.
--
-- A shape is all that admission needs to know about a call: the JSON that its caller sent, with its run's rank added,
-- and for a suspect '!' and its crowd in front. A group is a shape without its limits, so the same workers can take any
-- call of it. A lane is the calls of one shape that take turns as one: those of a run, or of a fairness key.

local function get_group(name, description)
  local group = loaded.groups[name]
  if not group then
    group = { name = name, kind = description.kind, queue = description.queue, task = description.task }
    group.depth, group.rank, group.priority = description.depth, description.rank or 0, description.priority or 0
    group.batch, group.wait, group.crowd = description.batch, description.wait or 0, description.crowd
    group.is_local = string.sub(group.kind, 1, 5) == 'local'
    loaded.groups[name] = group
  end
  return group
end

function Lanes.shape(text)
  local shape = loaded.shapes[text]
  if not shape then
    local crowd, json = string.match(text, '^!(%d+)(.*)$')
    local description = cjson.decode(json or text)
    assert(type(description.depth) == 'number' and type(description.task) == 'string' and description.queue, 'no shape')
    description.crowd = tonumber(crowd)
    -- The limits come last in the JSON, under the name that format 1 gave them.
    local head = description.gates and string.match(text, '^(.-),"gates":')
    shape =
      { text = text, rules = description.gates or {}, group = get_group(head and head .. '}' or text, description) }
    loaded.shapes[text] = shape
  end
  return shape
end

function Lanes.group(name) return Lanes.shape(name).group end

function Lanes.shape_of(call)
  local text = call.rank and '{"rank":' .. call.rank .. ',' .. string.sub(call.lane, 2) or call.lane
  return Lanes.shape(call.crowd and '!' .. call.crowd .. text or text)
end

-- A lane's name is whose turn it takes, a space, and its shape.
function Lanes.named(name)
  local lane = loaded.lanes[name]
  if not lane then
    local tenant, text = string.match(name, '^(%S+) (.*)$')
    local shape = Lanes.shape(text)
    lane = { name = name, tenant = tenant, shape = shape, group = shape.group, rules = shape.rules }
    loaded.lanes[name] = lane
  end
  return lane
end

function Lanes.of(call) return Lanes.named((call.tenant or call.run.id) .. ' ' .. Lanes.shape_of(call).text) end
