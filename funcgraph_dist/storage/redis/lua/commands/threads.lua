-- Threads and key spaces.

commands.delete_thread = Threads.delete

function commands.lease_key_space(key_space) redis_call('SADD', key('spaces', me.id), key_space) end

function commands.delete_key_space(key_space)
  redis_call('SREM', key('spaces', me.id), key_space)
  Threads.delete_key_space(key_space)
end
