-- Who may write to a namespace that is encrypted. `storage/encryption.py` makes the digest key that is kept here.

local FINGERPRINT = 16

-- `terms` is from a batch's header. The first digest key that is offered stands, which also restores one that Redis has
-- lost. A process that is joining may wrap that same key anew.
function Encryption.admits(terms, is_joining)
  local stored, offered = redis_call('GET', key('digest_key')), string.match(terms, ' (%x+)')
  if not offered then return not stored end
  if stored and string.sub(stored, 1, FINGERPRINT) ~= string.sub(offered, 1, FINGERPRINT) then return false end
  if not stored or is_joining and stored ~= offered then redis_call('SET', key('digest_key'), offered) end
  return true
end
