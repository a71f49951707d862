-- cancel_run: stop a run and all its calls, whoever coordinates it. A run that has ended keeps its outcome.
--
-- ARGV   run id
-- Reply  its status afterwards, or 'gone'

function verbs.cancel_run(id)
  local run = get_run(id)
  if not run or run.deleted then return { 'gone' } end
  cancel_run(run)
  return { run.status }
end
