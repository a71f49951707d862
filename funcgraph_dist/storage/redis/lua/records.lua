-- The JSON records of runs, calls and processes. A batch reads each once and writes back those it marked as changed.

-- A corrupt record counts as a missing one.
local function load_record(cache, id, hash, field)
  local text, readable, record = redis_call('HGET', hash, field), false, nil
  if text then readable, record = pcall(cjson.decode, text) end
  cache[id] = readable and type(record) == 'table' and (record.id == id or type(record.attempt) == 'number') and record
  return cache[id]
end

local function get_run(id)
  local run = runs[id]
  if run == nil then
    run = load_record(runs, id, key('journal', id), 'run')
    run = run and type(run.leg) == 'string' and tonumber(run.open) and tonumber(run.sleeps) and tonumber(run.order) and run or false
    runs[id] = run
  end
  return run
end

local function get_process(id)
  local process = processes[id]
  if process == nil then process = load_record(processes, id, key('processes'), id) end
  return process
end

-- A call's id is its run's id, a dash, and its name in that run's journal.
local function get_call(id)
  local call = calls[id]
  if call == nil then
    local run_id, name = string.match(id, '^(%w+)%-(.+)$')
    local run = run_id and get_run(run_id)
    call = run and load_record(calls, id, key('journal', run_id), name .. ':state')
    if call then call.id, call.name, call.run = id, name, run end
  end
  return call and not call.run.erased and call
end

local function new_call(run, name, spec)
  local call = { id = run.id .. '-' .. name, name = name, run = run, spec = spec, attempt = 0, made = now, born_in = run.resumes }
  calls[call.id], changed_calls[call] = call, true
  return call
end

-- A caller's records are named "scope.n", and "scope.length" says how far to read.
local function extend_scope(run, name)
  local scope, n = string.match(name, '^(%w+%.)(%d+)$')
  lengths[run] = lengths[run] or {}
  lengths[run][scope] = n
end

local function save_lengths()
  for run, scopes in pairs(lengths) do
    for scope, n in pairs(run.erased and {} or scopes) do redis_call('HSET', key('journal', run.id), scope .. 'length', n + 1) end
  end
end

local function save_call(call)
  local run, name, spec, outcome = call.run, call.name, call.spec, call.outcome
  if run.erased then return end
  call.id, call.name, call.run, call.spec, call.outcome = nil, nil, nil, nil, nil
  local journal, state = key('journal', run.id), cjson.encode(call)
  if spec then redis_call('HSET', journal, name, spec) end
  if outcome then
    redis_call('HSET', journal, name .. ':state', state, name .. ':outcome', outcome)
  else
    redis_call('HSET', journal, name .. ':state', state)
  end
end

local function blobs_key(run) return key('blobs', run.thread or run.id) end

local function count(task, what, amount)
  local of_task = counters[task]
  if not of_task then
    of_task = {}
    counters[task] = of_task
  end
  of_task[what] = (of_task[what] or 0) + (amount or 1)
end

-- A timer's name is the action to take, a space, and what to take it on.
local function set_timer(action, subject, due)
  redis_call('ZADD', key('timers'), due, action .. ' ' .. subject)
  soonest_timer = math.min(soonest_timer or due, due)
end

local function clear_timer(action, subject) redis_call('ZREM', key('timers'), action .. ' ' .. subject) end
