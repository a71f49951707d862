-- Objects.

-- A value that keeps changing a little, such as a conversation, would be uploaded whole each time. So it stays in
-- pieces if its owner has most of those, and moves to pieces once its owner has this many objects like it.
local MOST_ALIKE, MOSTLY = 4, 0.75

local function suits_pieces(owner, name, sample)
  local found = 0
  for _, digest in ipairs(sample) do
    found = found + redis_call('HEXISTS', key('blobs', owner), digest)
  end
  return #sample > 0 and (found >= MOSTLY * #sample or Objects.count_alike(owner, name) >= MOST_ALIKE)
end

function commands.begin_upload(address, ticket, name, owner, reference, ...)
  local recorded = redis_call('GET', key('bucket'))
  if recorded ~= address then
    if recorded and redis_call('EXISTS', key('objects')) == 1 then return { 'elsewhere', recorded } end
    redis_call('SET', key('bucket'), address)
  end
  local root = redis_call('HGET', key('blobs', owner), reference)
  local existing = Objects.name_in(root)
  if not existing and (root or suits_pieces(owner, name, { ... })) then return { 'pieces', '' } end
  Objects.begin_upload(ticket, existing or name)
  return { 'held', existing or name }
end

commands.end_upload = Objects.end_upload

function commands.forget_objects(...) redis_call('SREM', key('unnamed'), ...) end
