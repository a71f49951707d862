-- A run's log of events, which its streams are made from.

local MOST_EVENTS = 1000000

-- Events are numbered without gaps, so that a reader can tell when it has missed some.
function Events.log(run, kind, subject, payload)
  changed.logs[run], changed.runs[run] = true, true
  if not run.events then return end
  run.events = run.events + 1
  local id = '0-' .. run.events
  redis_call('XADD', key('events', run.id), 'MAXLEN', '~', MOST_EVENTS, id, kind, subject, now_text, payload or '')
end

-- `audience` is 'followers', who want each event, or 'awaiters', who want the end. Each is told once.
function Events.ask_for_news(run, audience)
  run[audience] = run[audience] or {}
  run[audience][me.id], changed.runs[run] = true, true
end

function Events.tell(run, audience)
  for process_id in pairs(run[audience] or {}) do
    Messages.news(process_id, run.id)
  end
  run[audience] = nil
end
