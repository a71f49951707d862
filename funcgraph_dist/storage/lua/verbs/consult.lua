-- consult: pass a question to the process that runs an entrypoint's body, since only it has the body's policies.
--
-- ARGV   run id, the call that the body runs in ('' for the run's own), ticket, question
-- The sender asks again if no answer comes. An empty answer means that the body will not be back.

function verbs.consult(run_id, name, ticket, question)
  local run = get_run(run_id)
  local holder = run and (name ~= '' and get_call(run_id .. '-' .. name) or carrier_of(run))
  if not run or not ACTIVE[run.status] or holder and not OPEN[holder.status] then return send(me.id, 'advice', ticket) end
  send(holder and holder.worker or run.owner, 'consult', ticket, me.id, question)
end

-- advise: the answer.   ARGV the process that asked, ticket, answer
function verbs.advise(process_id, ticket, answer) send(process_id, 'advice', ticket, '', answer) end
