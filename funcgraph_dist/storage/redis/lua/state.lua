-- All that a batch keeps in memory. The library outlives the batch and serves every namespace, so no other file may
-- keep anything that changes at its top level.

local commands, timer_actions = {}, {}

local redis_call, prefix, time, now, now_text
local me -- the record of the process that sent the batch
local out_of_memory, soonest_timer
local grants_left -- bounds the time for which one batch blocks Redis
local runs, calls, processes, lanes, pools, fences, known -- what has been read or parsed
local changed_runs, changed_calls, changed_processes, counters, lengths, messages -- what is left to write
local logged_runs, unlisted_lanes, stirred_pools, opened_gates -- what is left to act on

local function begin_batch(namespace, full)
  redis_call, prefix, out_of_memory = redis.call, namespace, full
  time = redis_call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
  now_text = tostring(now)
  me, soonest_timer, grants_left = nil, nil, 1000
  runs, calls, processes, lanes, pools, fences, known = {}, {}, {}, {}, {}, {}, {}
  changed_runs, changed_calls, changed_processes, counters, lengths, messages = {}, {}, {}, {}, {}, {}
  logged_runs, unlisted_lanes, stirred_pools, opened_gates = {}, {}, {}, {}
end
