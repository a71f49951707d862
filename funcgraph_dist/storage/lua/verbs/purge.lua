-- purge: fail a page of a queue's waiting calls, so that their callers hear of it.
--
-- ARGV   queue
-- Reply  how many; 0 when the queue is empty

function verbs.purge(queue)
  for _, kind in ipairs({ 'sync', 'async' }) do
    for _, text in ipairs(redis_call('ZRANGE', key('lanes', kind .. ':' .. queue), 0, -1)) do
      local readable, lane = pcall(get_lane, text)
      local failed = readable and fail_lane(lane, 'purged') or 0
      if failed > 0 then return { failed } end
    end
  end
  return { 0 }
end
