-- follow:     send 'news' once, as soon as the run has more events than the sender has seen.
--             ARGV run id, events seen ('' to wait for the next, whatever its number)
-- await_end:  send 'news' once, when the run has ended or paused.
--             ARGV run id
-- need:       a task or body waits for another run. That run now ranks above the waiter's, so its calls are in lanes of
--             their own, which a worker that is full of such waiters still takes. Repeating this passes a rise along.
--             ARGV fence, run id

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

verbs.need = fenced(function(run, _, id)
  local needed, rank = get_run(id), (run.rank or 0) + 1
  if not needed or needed == run or (needed.rank or 0) >= rank then return end
  needed.rank, changed_runs[needed] = rank, true
  local carrier = carrier_of(needed)
  if carrier then promote(carrier) end
end)
