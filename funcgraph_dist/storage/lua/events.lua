-- Telling processes what happened: messages to one inbox, and the log that a run's streams are made from.

local MOST_EVENTS = 1000000

-- A process that was reaped has no inbox. It audits its calls when it comes back, so it misses nothing.
local function send(process_id, kind, subject, a, b, c, d)
  if not process_id then return end
  if reachable[process_id] == nil then
    reachable[process_id] = processes[process_id] or redis_call('HEXISTS', key('processes'), process_id) == 1
  end
  if not reachable[process_id] then return end
  if c then
    redis_call('XADD', key('inbox', process_id), '*', kind, subject, a, b, c, d)
  else
    redis_call('XADD', key('inbox', process_id), '*', kind, subject, a or '', b or '')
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
