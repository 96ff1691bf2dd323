-- What nodes tell each other besides their counts: plans, and resets. Each entry has a revision, so that a node asks
-- only for what is new to it. `bulletin.rs` writes the argument and reads the reply.
local header_key, entries_key, revisions_key = KEYS[1], KEYS[2], KEYS[3]
local HEADER_SECONDS, ENTRY_SECONDS = 60, 30 * 86400
local call, time = cjson.decode(ARGV[1]), redis.call('TIME')
local now = time[1] * 1e6 + time[2]

-- A node that finds another `born` than before knows that the store has lost its data.
local header = redis.call('HMGET', header_key, 'format', 'born')
local format, created_at = tonumber(header[1]) or call.format, tonumber(header[2]) or now
if format > call.format then return { format, created_at, now, 0, {} } end
if redis.call('TTL', header_key) < HEADER_SECONDS / 2 then
  redis.call('HSET', header_key, 'format', format, 'born', string.format('%d', created_at))
  redis.call('EXPIRE', header_key, HEADER_SECONDS)
end

local revision = math.max(now, tonumber(redis.call('ZREVRANGE', revisions_key, 0, 0, 'WITHSCORES')[2]) or 0)
for _, entry in ipairs(call.entries) do
  if entry.overrules or redis.call('HEXISTS', entries_key, entry.subject) == 0 then
    revision = revision + 1
    redis.call('HSET', entries_key, entry.subject, entry.text)
    redis.call('ZADD', revisions_key, string.format('%d', revision), entry.subject)
  end
end
for _, key in ipairs({ entries_key, revisions_key }) do
  if redis.call('TTL', key) < ENTRY_SECONDS - 3600 then redis.call('EXPIRE', key, ENTRY_SECONDS) end
end

local since, updates = created_at == call.born and call.since or 0, {}
local after = string.format('(%d', since)
local found = redis.call('ZRANGEBYSCORE', revisions_key, after, '+inf', 'WITHSCORES', 'LIMIT', 0, call.page)
for index = 1, #found, 2 do
  since = tonumber(found[index + 1])
  updates[#updates + 1] = { found[index], redis.call('HGET', entries_key, found[index]) or '', since }
end
return { format, created_at, now, since, updates }
