-- follow: send 'news' once, as soon as the run has more events than the sender has seen.
--
-- ARGV   run id, events seen ('' to wait for the next, whatever its number)

function verbs.follow(id, seen)
  local run = get_run(id)
  if not run or seen ~= '' and (run.events or 0) > tonumber(seen) then return send(me.id, 'news', id) end
  run.followers = run.followers or {}
  run.followers[me.id], changed_runs[run] = true, true
end
