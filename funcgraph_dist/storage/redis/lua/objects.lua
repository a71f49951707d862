-- Values in the bucket, which `storage/blobs/objects.py` uploads and deletes.
--
-- An object is kept for as long as an owner names it or an upload holds it. An upload holds it from before its first
-- byte is written until the write that names it has been tried, or its process has gone. So whatever a crash leaves is
-- known here. Once nothing holds an object, nothing can name it again, and any process may delete it.

local OBJECT, FIRST, LAST, LIKENESS = '\193o', 9, 40, 8
local LONGEST_FIELD = 128 -- A field that is longer holds a value, and is not worth reading to find that out.
local LEASES_PER_CHECK = 3

local function name_in(record)
  return record and string.sub(record, 1, 2) == OBJECT and string.sub(record, FIRST, LAST) or nil
end
Objects.name_in = name_in

local function likeness_of(name) return string.sub(name, 1, LIKENESS) end

-- Returns whether that was the last one.
local function count_down(hash, field)
  return redis_call('HINCRBY', hash, field, -1) <= 0 and redis_call('HDEL', hash, field) == 1
end

local function hold(name) redis_call('HINCRBY', key('objects'), name, 1) end

local function release(name)
  if count_down(key('objects'), name) then redis_call('SADD', key('unnamed'), name) end
end

-- The owner is about to store a record, which may be an object's.
function Objects.name(owner, record)
  local name = name_in(record)
  if not name then return end
  if redis_call('HEXISTS', key('objects'), name) == 0 then
    error('its object was swept, since Redis had lost touch with this process during the upload', 0)
  end
  if redis_call('HINCRBY', key('named', owner), name, 1) > 1 then return end
  redis_call('HINCRBY', key('named', owner), likeness_of(name), 1)
  hold(name)
end

function Objects.unname(owner, record)
  local name, named = name_in(record), key('named', owner)
  if name and redis_call('HEXISTS', named, name) == 1 and count_down(named, name) then
    count_down(named, likeness_of(name))
    release(name)
  end
end

-- The owner is about to delete or overwrite this field.
function Objects.unname_field(owner, hash, field)
  local size = redis_call('HSTRLEN', hash, field)
  if size >= LAST and size <= LONGEST_FIELD then Objects.unname(owner, redis_call('HGET', hash, field)) end
end

function Objects.has_any(owner) return redis_call('EXISTS', key('named', owner)) == 1 end

-- How many of the owner's objects are probably much the same as this one.
function Objects.count_alike(owner, name)
  return tonumber(redis_call('HGET', key('named', owner), likeness_of(name))) or 0
end

-- The names move to a key of their own at once, so that a later owner with the same id starts with none.
function Objects.delete_owner(owner)
  if not Objects.has_any(owner) then return end
  local number = redis_call('INCR', key('disownings'))
  redis_call('RENAME', key('named', owner), key('disowned', number))
  Timers.carry_over('disown', number)
end

function on_timer.disown(number)
  local disowned = key('disowned', number)
  for _, name in ipairs(redis_call('HRANDFIELD', disowned, page_size(BUDGET)) or {}) do
    spend(0.5)
    redis_call('HDEL', disowned, name)
    if #name > LIKENESS then release(name) end
  end
  if redis_call('EXISTS', disowned) == 1 then Timers.carry_over('disown', number) end
end

function Objects.copy_owner(source, target)
  redis_call('COPY', key('named', source), key('named', target))
  for _, name in ipairs(redis_call('HKEYS', key('named', target))) do
    if #name > LIKENESS then hold(name) end
  end
end

-- An upload's hold is its timer.
local function subject_of(ticket, name) return me.id .. ' ' .. ticket .. ' ' .. name end

local function check_later(subject, process) Timers.set('upload', subject, now + LEASES_PER_CHECK * process.lease) end

function Objects.begin_upload(ticket, name)
  hold(name)
  check_later(subject_of(ticket, name), me)
end

function Objects.end_upload(ticket, name)
  if redis_call('ZREM', key('timers'), 'upload ' .. subject_of(ticket, name)) == 1 then return release(name) end
  -- Its process was taken for dead, and may have written more of the object since that was swept.
  if redis_call('HEXISTS', key('objects'), name) == 0 then redis_call('SADD', key('unnamed'), name) end
end

function on_timer.upload(subject)
  local process_id, name = string.match(subject, '^(%S+) %S+ (%S+)$')
  local process = Records.process(process_id)
  if process then return check_later(subject, process) end
  release(name)
end
