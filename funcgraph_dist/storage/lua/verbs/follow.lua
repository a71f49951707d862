-- follow:     send 'news' once, as soon as the run has more events than the sender has seen.
--             ARGV run id, events seen ('' to wait for the next, whatever its number)
-- await_end:  send 'news' once, when the run has ended or paused.
--             ARGV run id

function verbs.follow(id, seen)
  local run = get_run(id)
  if not run or seen ~= '' and (run.events or 0) > tonumber(seen) then return send(me.id, 'news', id) end
  run.followers = run.followers or {}
  run.followers[me.id], changed_runs[run] = true, true
end

function verbs.await_end(id)
  local run = get_run(id)
  if not run or not ACTIVE[run.status] then return send(me.id, 'news', id) end
  run.awaiters = run.awaiters or {}
  run.awaiters[me.id], changed_runs[run] = true, true
end
