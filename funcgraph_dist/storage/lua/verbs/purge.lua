-- purge: fail a page of a queue's waiting calls, so that their callers hear of it.
--
-- ARGV   queue
-- Reply  how many; 0 when the queue is empty

function verbs.purge(queue)
  for _, kind in ipairs({ 'sync', 'async' }) do
    for _, text in ipairs(redis_call('ZRANGE', key('lanes', kind .. ':' .. queue), 0, -1)) do
      local failed = fail_lane(get_lane(text), 'purged')
      if failed > 0 then return { failed } end
    end
  end
  return { 0 }
end
