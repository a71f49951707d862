-- A batch: apply one process's commands in order, admit what they have made possible, and save. It is safe to repeat.
--
-- KEYS   the namespace's prefix
-- ARGV   the process's id, the batch's number (0 for one that is harmless twice), its terms, and the first entry of its
--        inbox that it has not read; then for each command its name, how many arguments it has, and those. The terms
--        are its lease in ms and, if it has keys, a space and the namespace's digest key
-- Reply  ms until a timer is due, or '' if none is known; 'new' if the process was not registered, 'gap' if Redis has
--        lost its previous batch, or ''; then for each command that replied its index, how many values, and those

local BATCHES_PER_TRIM = 8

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
      for _, value in ipairs(values) do
        reply[#reply + 1] = value
      end
    end
    if values == RESEND then return end
    at, index = last + 1, index + 1
  end
end

-- Most batches reply nothing, so a reply is kept only if it says something.
local function keep_reply(process_id, number, reply)
  if reply[2] == '' and not reply[3] then return end
  redis_call('DEL', key('reply', process_id))
  redis_call('RPUSH', key('reply', process_id), number, unpack(reply))
end

local function repeat_reply(process_id, number)
  local kept = redis_call('LRANGE', key('reply', process_id), 0, -1)
  return tonumber(table.remove(kept, 1)) == number and kept or { 0, '' }
end

local function save()
  -- Whatever goes wrong in admission, the outcomes that the commands have just recorded must still be saved.
  Garbage.isolate('admission', Admission.run)
  Garbage.isolate('slots', Slots.publish_all)
  Garbage.isolate('queue', Queue.save)
  Garbage.isolate('limits', Limits.save)
  Records.save()
  Messages.deliver()
end

-- The process lacks the namespace's keys. Its work goes to others at once, and through no fault of any call.
local function turn_away()
  if me then
    me.stopping = true
    Processes.reap(me)
    save()
  end
  return redis.error_reply('ENCRYPTED namespace')
end

function Batch.apply(keys, args, is_full)
  begin_batch(keys[1], is_full)
  local process_id, number, unread = args[1], tonumber(args[2]), args[4]
  local reply = { '', '' }
  me = Records.process(process_id)
  if not me and number == 0 then return reply end
  local older = not me and Upgrade.run()
  if older then return redis.error_reply('OLDER ' .. older) end
  if number > 0 then
    if not Encryption.admits(args[3], not me) then return turn_away() end
    local latest = tonumber(redis_call('SET', key('batch', process_id), number, 'GET')) or 0
    -- A batch that was held up in a dead connection can arrive even after the one that followed it.
    if latest > number then redis_call('SET', key('batch', process_id), latest) end
    if latest >= number then return repeat_reply(process_id, number) end
    if latest + 1 < number then reply[2] = 'gap' end
  end
  if not me then
    Processes.register(process_id, tonumber(string.match(args[3], '%d+')), unread)
    reply[2] = 'new'
  end
  if number > 0 and (number % BATCHES_PER_TRIM == 0 or args[5] == 'tick') then
    redis_call('XTRIM', key('inbox', process_id), 'MINID', unread)
    if redis_call('EXISTS', key('inbox', process_id)) == 0 then Messages.open_inbox(process_id, unread) end
  end
  apply_commands(args, reply)
  save()
  if soonest_timer then reply[1] = math.max(0, math.ceil(soonest_timer - now)) end
  if number > 0 and loaded.processes[process_id] then keep_reply(process_id, number, reply) end
  return reply
end
