-- All that a batch keeps in memory, and the modules of the library.
--
-- The library outlives a batch and serves every namespace, so no other file may keep anything that changes at its top
-- level. Each of the other files fills one of these tables, and its own `local`s are private to it.

local Records, Timers, Messages, Events, Garbage, Encryption = {}, {}, {}, {}, {}, {}
local Lanes, Limits, Crews, Slots, Queue, Admission, Blame = {}, {}, {}, {}, {}, {}, {}
local Objects = {}
local Blobs, Cache, Calls, Runs, Threads, Processes, Upgrade, Batch = {}, {}, {}, {}, {}, {}, {}, {}

-- These have a function for each command that `commands.py` can send, and for each kind of timer.
local commands, on_timer = {}, {}

-- A command gives this reply to stop the batch. It is then sent again with all its pieces, ahead of the rest.
local RESEND = { 'resend' }

local redis_call, prefix
local time, now, now_text -- This is Redis's clock at the start of the batch: its reply, and milliseconds.
local me -- This is the record of the process that sent the batch.
local out_of_memory, soonest_timer

-- Redis serves nobody else during a batch. So every loop whose length a user controls counts its steps against this
-- budget, where one is about as much work as settling a call, and leaves the rest to a timer that is due at once.
local BUDGET = 400
local work_left

local loaded -- This has what has been read or parsed, by kind.
local changed -- This has what is left to write, by kind.
local pending -- This has what admission has yet to act on, by kind.

local function begin_batch(namespace, is_full)
  redis_call, prefix, out_of_memory = redis.call, namespace, is_full
  time = redis_call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
  now_text = tostring(now)
  me, soonest_timer, work_left = nil, nil, BUDGET
  loaded = { runs = {}, calls = {}, processes = {}, fences = {}, shapes = {}, groups = {}, lanes = {}, limits = {} }
  loaded.best_worker, loaded.has_backlog = {}, {}
  changed = { runs = {}, calls = {}, processes = {}, lengths = {}, counters = {}, logs = {}, messages = {} }
  pending = { arrivals = {}, lanes = {}, limits = {}, crews = {}, slots = {} }
end

local function spend(steps) work_left = work_left - steps end

-- How many items a loop may take in one go. It is never none, so that every loop makes progress.
local function page_size(most) return math.max(1, math.min(most, math.floor(work_left))) end
