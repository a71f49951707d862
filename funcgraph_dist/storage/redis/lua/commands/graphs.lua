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

function commands.graph_put(thread, ns, id, run, record, ...)
  if out_of_memory then return { 'full' } end
  local hash, values, name = key('graph', thread), { ... }, 'c ' .. ns .. ' ' .. id
  for at = 1, #values, 2 do
    if values[at + 1] == '' and redis_call('HEXISTS', hash, values[at]) == 0 then return { 'missing' } end
  end
  for at = 1, #values, 2 do
    if values[at + 1] ~= '' then redis_call('HSET', hash, values[at], values[at + 1]) end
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
  for at = 1, #writes, 3 do
    redis_call(writes[at + 2] == '1' and 'HSET' or 'HSETNX', key('graph', thread), writes[at], writes[at + 1])
    redis_call('ZADD', key('graph_index', thread), 0, writes[at])
  end
  return { 'stored' }
end

function commands.graph_drop(thread, ...)
  redis_call('HDEL', key('graph', thread), ...)
  redis_call('ZREM', key('graph_index', thread), ...)
  for _, name in ipairs({ ... }) do
    if string.sub(name, 1, 2) == 'r ' then redis_call('ZREM', listing(thread, name)) end
  end
end

-- The thread's content goes in the last step, all at once, so that nobody reads half of it.
function commands.graph_delete(thread)
  local runs = runs_of(thread, RUNS_PER_PAGE)
  if #runs > 0 then commands.graph_drop(thread, unpack(runs)) end
  if #runs == RUNS_PER_PAGE then return { 'more' } end
  redis_call('UNLINK', key('graph', thread), key('graph_index', thread))
  return { 'done' }
end

function commands.graph_copy(source, target)
  if out_of_memory then return { 'full' } end
  if redis_call('EXISTS', key('graph', target)) == 1 then return { 'exists' } end
  for _, name in ipairs({ 'graph', 'graph_index' }) do
    redis_call('COPY', key(name, source), key(name, target))
  end
  for _, run in ipairs(runs_of(target, -1)) do
    enlist(target, run)
  end
  return { 'stored' }
end
