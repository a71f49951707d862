-- The functions that clients call.

local STAGED_SECONDS = 600

local function staged_key(args) return key('staged', args[1] .. '.' .. args[2]) end

-- stage: keep one piece of a batch that cannot be sent whole, and renew its sender's lease. Safe to repeat.
--
-- ARGV   the batch's header, the piece's offset, the piece
local function stage(keys, args)
  Batch.apply(keys, { args[1], '0', args[3], '', 'keep_alive', '0' })
  if not Encryption.admits(args[3]) then return redis.error_reply('ENCRYPTED namespace') end
  redis_call('HSET', staged_key(args), args[5], args[6])
  redis_call('EXPIRE', staged_key(args), STAGED_SECONDS)
  return {}
end

-- The arguments that the pieces spell, each after its length; or nothing, if a piece is missing.
local function join(args)
  local pieces, size, total = {}, 0, tonumber(args[6])
  while size < total do
    local piece = redis_call('HGET', staged_key(args), size)
    if not piece then return end
    pieces[#pieces + 1], size = piece, size + #piece
  end
  redis_call('DEL', staged_key(args))
  local text, at, joined = table.concat(pieces), 1, { unpack(args, 1, 4) }
  while at <= total do
    local length = struct.unpack('>I4', text, at)
    joined[#joined + 1] = string.sub(text, at + 4, at + 3 + length)
    at = at + 4 + length
  end
  return joined
end

-- In place of its commands, a batch may have 'staged' and their size. An empty reply asks for the pieces again.
local function apply(keys, args, is_full)
  if args[5] == 'staged' then
    begin_batch(keys[1], is_full)
    args = join(args)
  end
  return args and Batch.apply(keys, args, is_full) or {}
end

redis.register_function(NAME, apply)

-- A full Redis refuses the function above before it starts. Through this one, leases are still renewed, results
-- recorded and threads deleted, while the commands that would add work refuse.
redis.register_function({
  function_name = NAME .. '_full',
  callback = function(keys, args) return apply(keys, args, true) end,
  flags = { 'allow-oom' },
})

redis.register_function({ function_name = NAME .. '_stage', callback = stage, flags = { 'allow-oom' } })
