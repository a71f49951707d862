-- The functions that clients call.

redis.register_function(NAME, batch)

-- A full Redis refuses the function above before it starts. Through this one, leases are still renewed, results
-- recorded and threads deleted, while the verbs that would add work refuse.
redis.register_function({
  function_name = NAME .. '_full',
  callback = function(keys, args) return batch(keys, args, true) end,
  flags = { 'allow-oom' },
})
