-- Messages to a process's inbox. `messages.py` has the reading side of each.
--
-- A message leaves only once the batch has saved its records, so that nobody hears of what Redis does not hold.

-- Most messages have up to three fields after their kind. Only a job has five.
local function send(process_id, run, ...)
  if process_id then changed.messages[#changed.messages + 1] = { process_id, run, ... } end
end

function Messages.job(call, process, shape, spec)
  local run = call.run
  local facts = table.concat({
    call.failures or 0,
    call.retrying and 1 or 0,
    run.leg,
    call.first or now_text,
    process.grants,
    call.watched and 1 or 0,
    call.losses or 0,
    call.overrides or '',
  }, ' ')
  send(process.id, run, 'job', Calls.fence_of(call), facts, run.thread or '', shape.text, spec)
end

function Messages.outcome(process_id, call)
  local facts = (call.fault or call.status) .. ' ' .. call.order .. ' ' .. (call.reads or '')
  send(process_id, call.run, 'outcome', call.id, facts, Records.outcome_of(call) or '')
end

function Messages.stop(process_id, fence, reason) send(process_id, false, 'stop', fence, reason, '') end

function Messages.slot_back(process_id, fence) send(process_id, false, 'slot_back', fence) end

function Messages.audited(call_id, finding, name) send(me.id, false, 'audited', call_id, finding, name or '') end

function Messages.news(process_id, run_id) send(process_id, false, 'news', run_id) end

function Messages.policy_asked(process_id, ticket, question)
  send(process_id, false, 'policy_asked', ticket, me.id, question)
end

function Messages.policy_answered(process_id, ticket, answer)
  send(process_id, false, 'policy_answered', ticket, answer, '')
end

function Messages.chunk(run, mode, payload) send(run.owner, false, 'chunk', run.id, mode, payload) end

function Messages.mark() send(me.id, false, 'mark', '') end

-- The inbox goes on from where the process has read to, even on a new primary whose clock is behind.
function Messages.open_inbox(process_id, unread)
  redis.pcall('XADD', key('inbox', process_id), 'MAXLEN', 0, unread, 'mark', '')
end

-- A process that was reaped has no inbox. It audits its calls when it comes back, so it misses nothing.
function Messages.deliver()
  for _, message in ipairs(changed.messages) do
    local run = message[2]
    if not (run and run.unsaved) then
      redis.pcall('XADD', key('inbox', message[1]), 'NOMKSTREAM', '*', unpack(message, 3))
    end
  end
end
