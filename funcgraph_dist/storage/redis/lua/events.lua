-- Telling processes what happened: messages to one inbox, and the log that a run's streams are made from.

local MOST_EVENTS = 1000000

-- A message leaves only when the batch has saved its records, so that nobody hears of what Redis does not hold.
local function send(process_id, kind, subject, a, b, c, d)
  if not process_id then return end
  messages[#messages + 1] = { process_id, kind, subject, a or '', b or '', c, d }
end

-- Tell of a call's new state, unless it turns out that the call cannot be saved.
local function send_about(call, ...)
  local count_before = #messages
  send(...)
  if #messages > count_before then messages[#messages].call = call end
end

-- A process that was reaped has no inbox. It audits its calls when it comes back, so it misses nothing.
local function deliver_messages()
  local reachable = {}
  for _, message in ipairs(messages) do
    local id = message[1]
    if reachable[id] == nil then
      reachable[id] = processes[id] or redis_call('HEXISTS', key('processes'), id) == 1
    end
    if reachable[id] and not (message.call and message.call.unsaved) then
      redis.pcall('XADD', key('inbox', id), '*', unpack(message, 2, message[6] and 7 or 5))
    end
  end
end

-- Events are numbered without gaps, so that a reader can tell when it has missed some.
local function log(run, kind, subject, payload)
  logged_runs[run], changed_runs[run] = true, true
  if not run.events then return end
  run.events = run.events + 1
  redis_call('XADD', key('events', run.id), 'MAXLEN', '~', MOST_EVENTS, '0-' .. run.events, kind, subject, now_text, payload or '')
end

-- `group` is 'followers', who want each event, or 'awaiters', who want the end.
local function wake(run, group)
  for process_id in pairs(run[group] or {}) do send(process_id, 'news', run.id) end
  run[group] = nil
end
