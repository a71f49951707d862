-- hand_over: give the leg that the sender has just opened to whichever worker takes its job.
--
-- ARGV   fence, the job's spec, its lane

verbs.hand_over = fenced(function(run, _, spec, lane)
  set_owner(run, nil)
  run.carrier = '@' .. run.leg
  local carrier = new_call(run, run.carrier, spec)
  carrier.lane = lane
  enqueue(carrier)
end)
