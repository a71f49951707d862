-- LangGraph's threads. `storage/graphs.py` says what the names in a thread's hash and index mean.

local RUNS_PER_PAGE = 2000

-- `run` is the name 'r <run id>'. Every thread with a checkpoint has the run with the empty id.
local function listing(thread, run)
  return key('graph_threads', Threads.key_space_of(thread)), string.sub(run, 3) .. ' ' .. thread
end

local function enlist(thread, run)
  local threads, entry = listing(thread, run)
  redis_call('ZADD', threads, 0, entry)
end

local function runs_of(thread, most)
  return redis_call('ZRANGEBYLEX', key('graph_index', thread), '[r ', '(r!', 'LIMIT', 0, most)
end

local function owner_of(thread) return 'graph ' .. thread end

local function release_field(thread, field)
  local hash = key('graph', thread)
  local value = redis_call('HSTRLEN', hash, field) == 33 and redis_call('HGET', hash, field)
  if Blobs.is_reference(value) then Blobs.release(owner_of(thread), value) end
end

-- A large value comes as an upload. Returns whether each of them, at every `step` from the second on, can be stored.
local function can_store(thread, values, step)
  for at = 2, #values, step do
    if Blobs.is_reference(values[at]) and not Blobs.plan(owner_of(thread), values[at]) then return false end
  end
  return true
end

local function set_field(thread, field, value)
  if Blobs.is_reference(value) then
    local plan = Blobs.plan(owner_of(thread), value)
    Blobs.hold(plan)
    value = plan.reference
  end
  release_field(thread, field)
  redis_call('HSET', key('graph', thread), field, value)
end

function commands.graph_put(thread, ns, id, run, record, ...)
  if out_of_memory then return { 'full' } end
  local hash, values, name = key('graph', thread), { ... }, 'c ' .. ns .. ' ' .. id
  for at = 1, #values, 2 do
    if values[at + 1] == '' and redis_call('HEXISTS', hash, values[at]) == 0 then return { 'missing' } end
  end
  if not can_store(thread, values, 2) then return RESEND end
  for at = 1, #values, 2 do
    if values[at + 1] ~= '' then set_field(thread, values[at], values[at + 1]) end
  end
  redis_call('HSET', hash, name, record)
  redis_call('ZADD', key('graph_index', thread), 0, name, 0, 'a ' .. id .. ' ' .. ns, 0, 'r ', 0, 'r ' .. run)
  enlist(thread, 'r ')
  if run ~= '' then enlist(thread, 'r ' .. run) end
  return { 'stored' }
end

function commands.graph_put_writes(thread, ...)
  if out_of_memory then return { 'full' } end
  local writes = { ... }
  if not can_store(thread, writes, 3) then return RESEND end
  for at = 1, #writes, 3 do
    if writes[at + 2] == '1' or redis_call('HEXISTS', key('graph', thread), writes[at]) == 0 then
      set_field(thread, writes[at], writes[at + 1])
    end
    redis_call('ZADD', key('graph_index', thread), 0, writes[at])
  end
  return { 'stored' }
end

function commands.graph_drop(thread, ...)
  for _, name in ipairs({ ... }) do
    if string.sub(name, 1, 2) == 'r ' then
      redis_call('ZREM', listing(thread, name))
    else
      release_field(thread, name)
    end
  end
  redis_call('HDEL', key('graph', thread), ...)
  redis_call('ZREM', key('graph_index', thread), ...)
end

-- The thread's content goes in the last step, all at once, so that nobody reads half of it.
function commands.graph_delete(thread)
  local runs = runs_of(thread, RUNS_PER_PAGE)
  if #runs > 0 then commands.graph_drop(thread, unpack(runs)) end
  if #runs == RUNS_PER_PAGE then return { 'more' } end
  redis_call('UNLINK', key('graph', thread), key('graph_index', thread))
  Blobs.delete_owner(owner_of(thread))
  return { 'done' }
end

function commands.graph_copy(source, target)
  if out_of_memory then return { 'full' } end
  if redis_call('EXISTS', key('graph', target)) == 1 then return { 'exists' } end
  for _, name in ipairs({ 'graph', 'graph_index' }) do
    redis_call('COPY', key(name, source), key(name, target))
  end
  Blobs.copy_owner(owner_of(source), owner_of(target))
  for _, run in ipairs(runs_of(target, -1)) do
    enlist(target, run)
  end
  return { 'stored' }
end
