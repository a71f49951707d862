-- `keep_runs`: dropping a thread's oldest runs, their checkpoints, and the values that only they held.
--
-- A thread's runs follow one another, so a run has the checkpoints from its own `first` up to the next run's.

-- How far the thread's checkpoints may be dropped: not its head, nor the one that an unfinished run started from.
local function lowest_needed(thread, latest)
  local head = tonumber(redis_call('HGET', key('thread', thread), 'head')) or math.huge
  return math.min(head, latest.status ~= 'done' and latest.base or head)
end

-- Each of these does a page, and returns whether it has finished.
local function drop_checkpoints(thread, until_number)
  local hash = key('thread', thread)
  local number = tonumber(redis_call('HGET', hash, 'oldest')) or 0
  local last = math.min(until_number, number + page_size(BUDGET))
  for each = number, last - 1 do
    spend(0.25)
    redis_call('HDEL', hash, each)
  end
  if last > number then redis_call('HSET', hash, 'oldest', last) end
  return last >= until_number
end

local function release_holds(thread, id)
  local holds = key('holds', id)
  for _, reference in ipairs(redis_call('HRANDFIELD', holds, page_size(BUDGET)) or {}) do
    spend(0.5)
    redis_call('HDEL', holds, reference)
    Blobs.release(thread, reference)
  end
  return redis_call('EXISTS', holds) == 0
end

-- The run stays first in the thread's list until it holds nothing. So if the thread is deleted meanwhile, nothing of
-- it is released in a later thread with the same id.
local function drop_oldest(thread, until_number)
  if not drop_checkpoints(thread, until_number) then return end
  local id = redis_call('LINDEX', key('runs', thread), 0)
  local run = Records.run(id)
  if run and not run.deleted then
    for _, name in ipairs(run.keys or {}) do
      redis_call('HDEL', key('thread', thread), 'key:' .. name)
    end
    Runs.erase(run)
  end
  if release_holds(thread, id) then redis_call('LPOP', key('runs', thread)) end
end

function on_timer.trim(thread)
  local latest, runs = Threads.latest_run(thread), key('runs', thread)
  if not latest or not latest.keep_runs then return end
  local is_unended = UNENDED[latest.status] or latest.status == 'paused'
  while redis_call('LLEN', runs) > latest.keep_runs + (is_unended and 1 or 0) do
    if work_left <= 0 then return Timers.carry_over('trim', thread) end
    spend(2)
    -- A run of format 1 does not say where its checkpoints begin, so those before it wait for the first run that does.
    local following = Records.run(redis_call('LINDEX', runs, 1))
    local until_number = following and following.first or 0
    local is_known = following and following.first or latest.status == 'done'
    if not is_known or until_number > lowest_needed(thread, latest) then return end
    drop_oldest(thread, until_number)
  end
end
