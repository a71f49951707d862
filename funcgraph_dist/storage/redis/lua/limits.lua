-- Limits: how much of each is in use, and whether a call may start.
--
-- A rule is what a call's shape says of one limit: its name, and its concurrency or rate or both. Each key of a `Limit`
-- has a name of its own. A call's cost counts against the rate, or against the concurrency if there is no rate.
--
-- A limit's record exists only while it is in use. It has:
--   used           the permits that running attempts hold
--   spent          the cost of the grants in its window; `first`, `last` and `per` are that window's times
--   per_until      a rule with a shorter period may shorten the window after this
--   held_until     no call starts before this, because a vendor has asked to be left alone
--   claim          the lane that others must leave room for
--   has_returning  whether an attempt that waited needs its permits back, which goes before any new call

local CLAIM_GRACE = 5000 -- A claim outlasts its lane's waking by this long, while the lane waits for a worker.
local WINDOW_PAGE = 500
local MOST_PASSES = 4

local function load(name)
  local limit = loaded.limits[name]
  if not limit then
    local text = redis_call('HGET', key('limits'), name)
    local readable, record = pcall(cjson.decode, text or '{}')
    limit = readable and type(record) == 'table' and record or {}
    limit.name, limit.was = name, text
    loaded.limits[name] = limit
  end
  return limit
end

-- An entry of a window is a grant's time, and then its cost unless that is 1.
local function read_entry(entry)
  local granted, cost = string.match(entry, '^(%d+) ?(%d*)$')
  return tonumber(granted), tonumber(cost) or 1
end

local function trim_window(limit, per)
  local window = key('window', limit.name)
  if not limit.spent then
    -- Format 1 kept a window without a record.
    limit.spent, limit.first, limit.last = redis_call('LLEN', window), 0, now
  end
  limit.per = per
  if limit.spent == 0 or limit.first + per >= now then return end
  if limit.last + per < now then
    limit.spent = 0
    return redis_call('UNLINK', window)
  end
  -- A limit mostly has a few entries to drop. Those that a page leaves behind only make it stricter for a moment.
  for _, size in ipairs({ 4, WINDOW_PAGE }) do
    local entries, expired = redis_call('LRANGE', window, 0, size - 1), 0
    for _, entry in ipairs(entries) do
      local granted, cost = read_entry(entry)
      limit.first = granted
      if granted + per >= now then break end
      expired, limit.spent = expired + 1, limit.spent - cost
    end
    spend(expired / 20)
    if expired > 0 then redis_call('LTRIM', window, expired, -1) end
    if expired == #entries and #entries < size then limit.spent = 0 end
    if expired < size then return end
  end
end

-- When the window will have room for `excess` more, or else a time at which to look again.
local function time_of_room(limit, excess)
  if excess <= 1 then return limit.first + limit.per + 1 end
  local latest = now
  local entries = redis_call('LRANGE', key('window', limit.name), 0, math.min(excess, WINDOW_PAGE) - 1)
  spend(#entries / 50)
  for _, entry in ipairs(entries) do
    local granted, cost = read_entry(entry)
    latest, excess = granted, excess - cost
    if excess <= 0 then break end
  end
  return latest + limit.per + 1
end

-- Tasks may give one limit different periods, as during a deploy. Its window covers the longest that is still in use.
local function longest_per(limit, rule)
  if rule.per < (limit.per or 0) and now < (limit.per_until or 0) then return limit.per end
  if rule.per ~= limit.per or (limit.per_until or 0) < now + 2 * rule.per then limit.per_until = now + 3 * rule.per end
  return rule.per
end

-- For a shorter period than the window's: when no more than `most` will have been spent in it, unless that is so now.
local function time_of_room_within(limit, per, most)
  for page = 1, math.huge do
    local entries = redis_call('LRANGE', key('window', limit.name), -page * 50, -(page - 1) * 50 - 1)
    spend(1)
    for at = #entries, 1, -1 do
      local granted, cost = read_entry(entries[at])
      most = most - cost
      if granted + per < now then return nil end
      if most < 0 then return granted + per + 1 end
    end
    if #entries < 50 then return nil end
  end
end

local function permits_for(rule, cost) return rule.rate and 1 or cost end

local function has_permits(rule, permits)
  return not rule.concurrency or (load(rule.name).used or 0) + permits <= rule.concurrency
end

-- What a claim makes this lane leave for another. A call of a higher priority leaves nothing.
local function claimed_from(limit, lane)
  local claim = limit.claim
  if claim and claim.ends and claim.ends < now then limit.claim = nil end
  if not limit.claim or claim.lane == lane.name or claim.priority < lane.group.priority then return 0 end
  return claim.cost
end

local function is_open(rule, lane, cost)
  local limit = load(rule.name)
  local claimed = claimed_from(limit, lane)
  local permits = permits_for(rule, cost) + (claimed > 0 and permits_for(rule, claimed) or 0)
  if rule.concurrency and (limit.has_returning or not has_permits(rule, permits)) then return false end
  if not rule.rate then return true end
  trim_window(limit, longest_per(limit, rule))
  local needed = cost + claimed
  local excess = limit.spent + needed - rule.rate
  local room = nil
  if excess > 0 and rule.per < limit.per then
    room = time_of_room_within(limit, rule.per, rule.rate - needed)
    excess = (room or needed > rule.rate) and excess or 0
  elseif excess > 0 and limit.spent > 0 then
    room = time_of_room(limit, excess)
  end
  local opens = math.max(limit.held_until or 0, room or 0)
  if opens > now or room then limit.wake = math.min(limit.wake or opens, opens) end
  return excess <= 0 and opens <= now
end

-- Lanes that were blocked by the limit get another look when the batch's commands are done.
function Limits.reconsider(name) pending.limits[name] = true end

function Limits.reconsider_all(rules)
  for _, rule in ipairs(rules) do
    Limits.reconsider(rule.name)
  end
end

function Limits.drop_claims(lane, except)
  for _, rule in ipairs(lane.rules) do
    local limit = load(rule.name)
    if rule.name ~= except and limit.claim and limit.claim.lane == lane.name then
      limit.claim = nil
      Limits.reconsider(rule.name)
    end
  end
end

-- The lane is not waiting for the room that it has claimed, and may never use it, so its claims cannot last for good.
function Limits.start_claims_grace(lane)
  for _, rule in ipairs(lane.rules) do
    local claim = load(rule.name).claim
    if claim and claim.lane == lane.name then claim.ends = claim.ends or now + CLAIM_GRACE end
  end
end

-- Whether the call has been passed from one limit to another so often that they may never have room at one moment.
local function is_passed_around(call, blocking)
  if call.blocked_by ~= blocking then
    call.blocked_by, call.passes, changed.calls[call] = blocking, (call.passes or 0) + 1, true
  end
  return call.passes > MOST_PASSES
end

-- The name of a limit that keeps the call from starting now, if any.
--
-- A costly call would wait for ever behind cheap ones, which use up the room as it comes. So it claims the room, but
-- only once all its other limits allow it. So does one that is passed around, and it keeps its last claim for a while.
function Limits.blocking(lane, call)
  local blocking, blocking_cost, closed = nil, nil, 0
  for index, rule in ipairs(lane.rules) do
    local cost = call.costs and call.costs[index] or 1
    if not is_open(rule, lane, cost) then
      closed = closed + 1
      if not blocking or cost < blocking_cost then
        blocking, blocking_cost = rule.name, cost
      end
    end
  end
  if not blocking then return nil end
  local is_starving = #lane.rules > 1 and is_passed_around(call, blocking)
  if is_starving then
    Limits.start_claims_grace(lane)
  else
    Limits.drop_claims(lane, closed == 1 and blocking)
  end
  local limit = load(blocking)
  if closed == 1 and (blocking_cost > 1 or is_starving) and claimed_from(limit, lane) == 0 then
    limit.claim = { lane = lane.name, cost = blocking_cost, priority = lane.group.priority }
  end
  return blocking
end

function Limits.claimant(name)
  local claim = load(name).claim
  return claim and not claim.ends and claim.lane
end

-- `change` is 1 to take the permits and -1 to give them back.
function Limits.hold_permits(rules, costs, change)
  for index, rule in ipairs(rules) do
    if rule.concurrency then
      local limit = load(rule.name)
      limit.used = (limit.used or 0) + change * permits_for(rule, costs and costs[index] or 1)
      if change < 0 then Limits.reconsider(rule.name) end
    end
  end
end

-- Count a new attempt against the lane's rates.
function Limits.charge(lane, costs)
  Limits.drop_claims(lane)
  for index, rule in ipairs(lane.rules) do
    local cost = costs and costs[index] or 1
    if rule.rate and cost > 0 then
      local limit = load(rule.name)
      redis_call('RPUSH', key('window', rule.name), cost == 1 and now_text or now_text .. ' ' .. cost)
      if limit.spent == 0 then limit.first = now end
      limit.spent, limit.last = limit.spent + cost, now
    end
  end
end

-- A vendor has said when to try again. That goes for every call under the same rates, so that each need not find out.
function Limits.hold_rates(rules, ends)
  for _, rule in ipairs(rules) do
    if rule.rate then
      local limit = load(rule.name)
      limit.held_until = math.max(limit.held_until or 0, ends)
    end
  end
end

-- The name of a limit that has no permits for an attempt that wants its own back, if any.
function Limits.lacking_permits(rules, costs)
  for index, rule in ipairs(rules) do
    if not has_permits(rule, permits_for(rule, costs and costs[index] or 1)) then return rule.name end
  end
end

function Limits.has_returning(name) return load(name).has_returning end

function Limits.set_returning(name, has_returning) load(name).has_returning = has_returning or nil end

function on_timer.limit(name)
  local limit = load(name)
  if limit.per then trim_window(limit, limit.per) end
  limit.was = limit.was and '' -- Its timer has just gone, so it must be saved, which sets the next.
  Limits.reconsider(name)
end

-- Forget what has run out, and return the next time at which more will.
local function tidy(limit)
  if (limit.used or 0) <= 0 then limit.used = nil end
  if (limit.held_until or 0) <= now then limit.held_until = nil end
  if limit.claim and (limit.claim.ends or now) < now then limit.claim = nil end
  if (limit.spent or 0) <= 0 then
    limit.spent, limit.first, limit.last, limit.per, limit.per_until = nil, nil, nil, nil, nil
  end
  local window_ends = limit.spent and limit.last + limit.per + 1
  local claim_ends = limit.claim and limit.claim.ends and limit.claim.ends + 1
  return math.min(window_ends or math.huge, limit.held_until or math.huge, claim_ends or math.huge)
end

function Limits.save()
  for name, limit in pairs(loaded.limits) do
    local was, wake = limit.was, limit.wake
    limit.name, limit.was, limit.wake = nil, nil, nil
    local due = math.min(tidy(limit), wake or math.huge)
    local text = next(limit) and cjson.encode(limit) or false
    if text ~= was and text then redis_call('HSET', key('limits'), name, text) end
    if was and not text then redis_call('HDEL', key('limits'), name) end
    if due < math.huge and (wake or text ~= was) then Timers.set_no_later_than('limit', name, due) end
  end
end
