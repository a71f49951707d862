-- The records of runs, calls and processes. A batch reads each once, and writes back those that it has changed.

-- A call that has run and is done has a short form, which `storage/journal/states.py` describes and reads too.
local LARGEST_PACKED_RESULT = 100

-- The embedded Redis has no cmsgpack, and raises an error here. So it keeps JSON.
local function find_cmsgpack() return cmsgpack end

local function can_pack(call)
  if call.status ~= 'done' or not (call.order and call.host and pcall(find_cmsgpack)) then return false end
  return tonumber(call.made) and tonumber(call.queued) and tonumber(call.started) and tonumber(call.ended)
end

-- This takes the call apart.
local function pack_state(call, result)
  local made = call.made
  local packed = {
    call.order,
    call.attempt,
    made,
    call.queued - made,
    call.started - made,
    call.ended - made,
    call.host,
    false,
    result,
  }
  call.status, call.order, call.attempt, call.host = nil, nil, nil, nil
  call.made, call.queued, call.started, call.ended = nil, nil, nil, nil
  if next(call) then packed[8] = cjson.encode(call) end
  return cmsgpack.pack(packed)
end

local function parse_state(text)
  if string.sub(text, 1, 1) == '{' then return cjson.decode(text) end
  local order, attempt, made, to_queued, to_started, to_ended, host, others, result = unpack((cmsgpack.unpack(text)))
  local call = others and cjson.decode(others) or {}
  call.status, call.order, call.attempt, call.host, call.outcome = 'done', order, attempt, host, result
  call.made, call.queued, call.started, call.ended = made, made + to_queued, made + to_started, made + to_ended
  return call
end

-- A corrupt record counts as a missing one.
local function load(hash, field, parse)
  local text = redis_call('HGET', hash, field)
  if not text then return false end
  local readable, record = pcall(parse or cjson.decode, text)
  return readable and type(record) == 'table' and record
end

function Records.run(id)
  local run = loaded.runs[id]
  if run == nil then
    run = load(key('journal', id), 'run')
    local is_whole = run and run.id == id and type(run.leg) == 'string'
    run = is_whole and tonumber(run.open) and tonumber(run.sleeps) and tonumber(run.order) and run or false
    loaded.runs[id] = run
  end
  return run
end

function Records.process(id)
  local process = loaded.processes[id]
  if process == nil then
    process = load(key('processes'), id)
    process = process and process.id == id and process
    loaded.processes[id] = process
  end
  return process
end

-- A call's id is its run's id, a dash, and its name in that run's journal.
function Records.call(id)
  local call = loaded.calls[id]
  if call == nil then
    local run_id, name = string.match(id, '^(%w+)%-(.+)$')
    local run = run_id and Records.run(run_id)
    call = run and load(key('journal', run_id), name .. ':state', parse_state)
    call = call and type(call.attempt) == 'number' and call or false
    if call then
      call.id, call.name, call.run = id, name, run
    end
    loaded.calls[id] = call
  end
  return call and not call.run.erased and call
end

function Records.call_of(fence) return Records.call(string.match(fence, '^[^#]*')) end

function Records.new_call(run, name, spec)
  local call = { id = run.id .. '-' .. name, name = name, run = run, spec = spec, attempt = 0, made = now }
  call.born_in = run.resumes
  loaded.calls[call.id], changed.calls[call] = call, true
  return call
end

-- A caller's records are named "scope.n", and the field "scope.length" says how far to read.
function Records.extend_scope(run, name)
  local scope, n = string.match(name, '^(%w+%.)(%d+)$')
  changed.lengths[run] = changed.lengths[run] or {}
  changed.lengths[run][scope .. 'length'] = n + 1
end

function Records.outcome_of(call)
  return call.outcome or redis_call('HGET', key('journal', call.run.id), call.name .. ':outcome')
end

-- Add to a counter of the metrics.
function Records.count(task, what, amount)
  local field = what .. ' ' .. task
  changed.counters[field] = (changed.counters[field] or 0) + (amount or 1)
end

-- Lua can pass a command only a few thousand arguments.
local MOST_FIELDS = 4000

local function write_journal(run, fields)
  for at = 1, #fields, MOST_FIELDS do
    redis_call('HSET', key('journal', run.id), unpack(fields, at, math.min(at + MOST_FIELDS - 1, #fields)))
  end
end

-- Each run's changes go in one write. A run whose write fails is marked, so that nobody is told of them.
function Records.save()
  local fields_by_run = {}
  local function put(run, field, value)
    local fields = fields_by_run[run]
    if not fields then
      fields = {}
      fields_by_run[run] = fields
    end
    fields[#fields + 1] = field
    fields[#fields + 1] = value
  end
  local function put_call(call)
    local run, name, spec, outcome = call.run, call.name, call.spec, call.outcome
    call.id, call.name, call.run, call.spec, call.outcome = nil, nil, nil, nil, nil
    local is_packed = can_pack(call)
    local result = is_packed and outcome and #outcome <= LARGEST_PACKED_RESULT and outcome or nil
    put(run, name .. ':state', is_packed and pack_state(call, result) or cjson.encode(call))
    if spec then put(run, name, spec) end
    if outcome and not result then put(run, name .. ':outcome', outcome) end
  end
  local function put_run(run)
    Runs.before_saving(run)
    put(run, 'run', cjson.encode(run))
  end

  for call in pairs(changed.calls) do
    Garbage.isolate(call.id, put_call, call)
  end
  for run, lengths in pairs(changed.lengths) do
    for field, length in pairs(lengths) do
      put(run, field, length)
    end
  end
  for run in pairs(changed.runs) do
    if not run.erased then Garbage.isolate(run.id, put_run, run) end
  end
  for run, fields in pairs(fields_by_run) do
    if not run.erased then run.unsaved = not Garbage.isolate(run.id, write_journal, run, fields) end
  end
  for run in pairs(changed.runs) do
    if not run.erased then Garbage.isolate(run.id, Runs.after_saving, run) end
  end
  for process in pairs(changed.processes) do
    redis_call('HSET', key('processes'), process.id, cjson.encode(process))
  end
  for field, amount in pairs(changed.counters) do
    redis.pcall('HINCRBY', key('stats'), field, amount)
  end
end
