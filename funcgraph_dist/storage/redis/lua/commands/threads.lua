-- delete_thread: cancel the thread's run, and delete its checkpoints, runs and values.   ARGV thread
-- lease_key_space:   tie a key space to the sender's life.                                  ARGV space
-- delete_key_space:  delete everything in a key space of the sender's.                      ARGV space

commands.delete_thread = delete_thread

function commands.lease_key_space(space) redis_call('SADD', key('spaces', me.id), space) end

function commands.delete_key_space(space)
  redis_call('SREM', key('spaces', me.id), space)
  timer_actions.space(space)
end
