-- What nodes tell each other besides their counts: plans, and resets. Each entry has a revision, so that a node asks
-- only for what is new to it. `bulletin.rs` writes the argument and reads the reply.
local header_key, entries, revisions = KEYS[1], KEYS[2], KEYS[3]
local HEADER_SECONDS, ENTRY_SECONDS = 60, 30 * 86400
local call, time = cjson.decode(ARGV[1]), redis.call('TIME')
local now = time[1] * 1e6 + time[2]

-- A node that finds another `born` than before knows that the store has lost its data.
local header = redis.call('HMGET', header_key, 'format', 'born')
local format, born = tonumber(header[1]) or call.format, tonumber(header[2]) or now
if format > call.format then return { format, born, now, 0, {} } end
if redis.call('TTL', header_key) < HEADER_SECONDS / 2 then
  redis.call('HSET', header_key, 'format', format, 'born', string.format('%d', born))
  redis.call('EXPIRE', header_key, HEADER_SECONDS)
end

local revision = math.max(now, tonumber(redis.call('ZREVRANGE', revisions, 0, 0, 'WITHSCORES')[2]) or 0)
for _, entry in ipairs(call.entries) do
  if entry.overrules or redis.call('HEXISTS', entries, entry.subject) == 0 then
    revision = revision + 1
    redis.call('HSET', entries, entry.subject, entry.text)
    redis.call('ZADD', revisions, string.format('%d', revision), entry.subject)
  end
end
for _, key in ipairs({ entries, revisions }) do
  if redis.call('TTL', key) < ENTRY_SECONDS - 3600 then redis.call('EXPIRE', key, ENTRY_SECONDS) end
end

local since, news = born == call.born and call.since or 0, {}
local after = string.format('(%d', since)
local found = redis.call('ZRANGEBYSCORE', revisions, after, '+inf', 'WITHSCORES', 'LIMIT', 0, call.page)
for index = 1, #found, 2 do
  since = tonumber(found[index + 1])
  news[#news + 1] = { found[index], redis.call('HGET', entries, found[index]) or '', since }
end
return { format, born, now, since, news }
