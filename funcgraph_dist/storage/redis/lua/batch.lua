-- batch: apply one process's commands in order, admit what they made possible, and save. Safe to repeat.
--
-- KEYS   the namespace's prefix
-- ARGV   process id, batch number (0 for one that is harmless twice), lease in ms, its first unread inbox entry;
--        then for each command its name, how many arguments it has, and those
-- Reply  ms until a timer is due ('' if none is known); 'new' if the process was not registered, 'gap' if Redis has
--        lost its previous batch, else ''; then for each command that replied its index, how many values it gave, and those

local function register(process_id, lease, unread, is_first_batch)
  me = { id = process_id, lease = lease, pools = {}, slots = {}, busy = {}, floors = {} }
  processes[process_id], changed_processes[me] = me, true
  -- Its inbox goes on from where it has read to, even on a new primary whose clock is behind.
  if not is_first_batch then redis.pcall('XADD', key('inbox', process_id), 'MAXLEN', 0, unread, 'start', '') end
  renew(me)
end

local function apply_commands(args, reply)
  local at, index = 5, 0
  while args[at] do
    local last = at + 1 + args[at + 1]
    -- One bad record must not stop the rest of the batch, which is other runs' work.
    local worked, values = pcall(commands[args[at]], unpack(args, at + 2, last))
    if not worked then values = { 'error', type(values) == 'table' and values.err or tostring(values) } end
    if values then
      reply[#reply + 1] = index
      reply[#reply + 1] = #values
      for _, value in ipairs(values) do reply[#reply + 1] = value end
    end
    at, index = last + 1, index + 1
  end
end

local function save_all()
  isolate('lengths', save_lengths)
  for call in pairs(changed_calls) do call.unsaved = not isolate(call.id, save_call, call) end
  for run in pairs(changed_runs) do isolate(run.id, save_run, run) end
  for process in pairs(changed_processes) do redis_call('HSET', key('processes'), process.id, cjson.encode(process)) end
  for task, of_task in pairs(counters) do
    for what, amount in pairs(of_task) do redis.pcall('HINCRBY', key('stats'), what .. ' ' .. task, amount) end
  end
end

local function batch(keys, args, full)
  begin_batch(keys[1], full)
  local process_id, number, unread, reply_key = args[1], args[2], args[4], key('reply', args[1])
  local reply = { '', '' }
  if number ~= '0' then
    -- A batch held up in a dead connection can arrive even after the one that followed it. Nobody reads that reply.
    local latest = tonumber(redis_call('LINDEX', reply_key, 0)) or 0
    if latest >= tonumber(number) then return redis_call('LRANGE', reply_key, 1, -1) end
    if latest + 1 < tonumber(number) then reply[2] = 'gap' end
  end

  me = get_process(process_id)
  if not me and number == '0' then return reply end
  if not me then
    local older = upgrade_format()
    if older then return redis.error_reply('OLDER ' .. older) end
    register(process_id, tonumber(args[3]), unread, number == '1')
    reply[2] = 'new'
  end
  if number ~= '0' then redis_call('DEL', reply_key) end
  if unread ~= '' then redis_call('XTRIM', key('inbox', process_id), 'MINID', unread) end
  apply_commands(args, reply)
  -- Whatever goes wrong in admission, the outcomes that the commands have just recorded must still be saved.
  isolate('admission', admit_all)
  save_all()
  deliver_messages()

  if soonest_timer then reply[1] = math.max(0, soonest_timer - now) end
  if number ~= '0' and processes[process_id] then redis_call('RPUSH', reply_key, number, unpack(reply)) end
  return reply
end
