-- Large values, as the trees of pieces that `storage/blobs/pieces.py` makes. Each owner has its own.
--
-- A record is kept for as long as anything holds it: a node, a run, or a field of a thread. So if a node is there, all
-- that is below it is too. `shares` counts the holders beyond the first. A blob of format 1 has a first holder that
-- never lets go, since nothing says what refers to it.

local MARK, REFERENCE, DIGEST = 0xc1, 33, 16
local NODE, BUNDLE, FIRST_CHILD = '\193n', '\193b', 9
local BYTES_PER_STEP, RECORDS_PER_STEP = 10000, 10

function Blobs.owner_of(run) return run.thread or run.id end

-- This is true of an upload too, which starts with its reference.
function Blobs.is_reference(payload) return payload and string.byte(payload) == MARK end

local function children_of(record)
  local children = {}
  for at = FIRST_CHILD, string.sub(record, 1, 2) == NODE and #record or 0, DIGEST do
    children[#children + 1] = string.sub(record, at, at + DIGEST - 1)
  end
  return children
end

local function read_record(text, at)
  local a, b, c, d = string.byte(text, at, at + 3)
  local after = at + 4 + ((a * 256 + b) * 256 + c) * 256 + d
  return string.sub(text, at + 4, after - 1), after
end

local function with_length(record)
  local size, floor = #record, math.floor
  return string.char(floor(size / 2 ^ 24), floor(size / 2 ^ 16) % 256, floor(size / 256) % 256, size % 256) .. record
end

-- Work out, changing nothing, which of the offered records the owner lacks. Returns nil if one that is needed is
-- neither there nor offered.
local function plan_for(owner, reference, offered)
  local plan = { owner = owner, reference = reference, new = {} }
  local blobs, seen = key('blobs', owner), {}
  local function visit(name)
    if seen[name] then return true end
    seen[name] = true
    spend(1 / RECORDS_PER_STEP)
    if redis_call('HEXISTS', blobs, name) == 1 then return true end
    plan.new[name] = offered[name]
    for _, child in ipairs(offered[name] and children_of(offered[name]) or {}) do
      if not visit(child) then return false end
    end
    return offered[name] ~= nil
  end
  return visit(reference) and plan or nil
end

function Blobs.plan(owner, upload)
  local reference, offered, at = string.sub(upload, 1, REFERENCE), {}, REFERENCE + 1
  if at <= #upload then
    offered[reference], at = read_record(upload, at)
  end
  while at <= #upload do
    local digest = string.sub(upload, at, at + DIGEST - 1)
    offered[digest], at = read_record(upload, at + DIGEST)
  end
  spend(#upload / BYTES_PER_STEP)
  return plan_for(owner, reference, offered)
end

-- Add a holder to the planned value, and write what it lacks. With `is_for_good`, nothing will let go, so none counts.
function Blobs.hold(plan, is_for_good)
  local blobs, shares = key('blobs', plan.owner), key('shares', plan.owner)
  local function hold(name)
    local record = plan.new[name]
    if not record then return is_for_good or redis_call('HINCRBY', shares, name, 1) end
    plan.new[name] = nil
    Objects.name(plan.owner, record)
    -- Children come first, so that an error leaves no node without them.
    for _, child in ipairs(children_of(record)) do
      hold(child)
    end
    redis_call('HSET', blobs, name, record)
  end
  hold(plan.reference)
end

-- A run without a thread takes all its blobs with it when it expires.
local function hold_for(run, plan)
  if not run.thread then return Blobs.hold(plan, true) end
  if redis_call('HSETNX', key('holds', run.id), plan.reference, '') == 1 or plan.new[plan.reference] then
    Blobs.hold(plan)
  end
end

-- Returns false, having changed nothing, if the upload leaves out a piece that is not there.
function Blobs.put(run, upload)
  local plan = Blobs.plan(Blobs.owner_of(run), upload)
  if plan then hold_for(run, plan) end
  return plan ~= nil
end

function Blobs.release(owner, reference)
  redis_call('RPUSH', key('released', owner), reference)
  Timers.carry_over('free', owner)
end

function on_timer.free(owner)
  local blobs, shares, released = key('blobs', owner), key('shares', owner), key('released', owner)
  while work_left > 0 do
    spend(3 / RECORDS_PER_STEP)
    local name = redis_call('RPOP', released)
    if not name then return end
    local others = tonumber(redis_call('HGET', shares, name))
    if others == 1 then
      redis_call('HDEL', shares, name)
    elseif others then
      redis_call('HSET', shares, name, others - 1)
    else
      local record = redis_call('HGET', blobs, name) or ''
      local children = children_of(record)
      spend(#record / BYTES_PER_STEP)
      redis_call('HDEL', blobs, name)
      Objects.unname(owner, record)
      if #children > 0 then redis_call('RPUSH', released, unpack(children)) end
    end
  end
  Timers.carry_over('free', owner)
end

local KEYS_OF_AN_OWNER = { 'blobs', 'shares', 'released' }

function Blobs.delete_owner(owner)
  for _, name in ipairs(KEYS_OF_AN_OWNER) do
    redis_call('UNLINK', key(name, owner))
  end
  Objects.delete_owner(owner)
end
on_timer.blobs = Blobs.delete_owner

-- A key that expires would not let go of its objects.
function Blobs.expire_owner(owner, due)
  redis_call('PEXPIREAT', key('blobs', owner), due)
  if Objects.has_any(owner) then Timers.set('blobs', owner, due) end
end

function Blobs.copy_owner(source, target)
  -- A target that has just been emptied may still have pieces to let go of, and they must not be taken for these.
  Blobs.delete_owner(target)
  Objects.copy_owner(source, target)
  for _, name in ipairs(KEYS_OF_AN_OWNER) do
    redis_call('COPY', key(name, source), key(name, target))
  end
  Timers.carry_over('free', target)
end

-- The value as one record that needs no other, for the cache, which outlives the thread.
function Blobs.bundle(run, reference)
  local blobs, leaves = key('blobs', Blobs.owner_of(run)), { BUNDLE }
  local function gather(record)
    spend(1 / RECORDS_PER_STEP + #record / BYTES_PER_STEP)
    local children = children_of(record)
    if #children == 0 then leaves[#leaves + 1] = with_length(record) end
    for _, child in ipairs(#children > 0 and redis_call('HMGET', blobs, unpack(children)) or {}) do
      gather(child)
    end
  end
  local root = redis_call('HGET', blobs, reference)
  if string.sub(root, 1, 2) ~= NODE then return root end
  gather(root)
  return table.concat(leaves)
end

-- Give the run a value from the cache. `read` gives its record, and is called only if the run's thread lacks it.
function Blobs.adopt(run, reference, read)
  if Blobs.put(run, reference) then return end
  local record = read()
  spend(#record / BYTES_PER_STEP)
  hold_for(run, plan_for(Blobs.owner_of(run), reference, { [reference] = record }))
end
