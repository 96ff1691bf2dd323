-- Posts one node's entries to the change feed, and returns a page of the entries after that node's cursor.
-- `change_feed.rs` writes the argument and reads the reply.
--
-- The feed carries plans and resets. A hash holds the latest text of each subject, and a sorted set holds each
-- subject's revision. Revisions are microseconds on this server's clock, and they always increase.
local header_key = KEYS[1]
local entries_key = KEYS[2]
local revisions_key = KEYS[3]
local HEADER_SECONDS = 60
local ENTRY_SECONDS = 30 * 86400
local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

-- The field `born` is when the header was created. A node that sees it change knows that the store has lost its data.
local header = redis.call('HMGET', header_key, 'format', 'born')
local format = tonumber(header[1]) or call.format
local created_at = tonumber(header[2]) or now
-- A store with a newer format is left untouched.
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
-- The expiry is renewed at most once an hour, so that most polls write nothing.
for _, key in ipairs({ entries_key, revisions_key }) do
  if redis.call('TTL', key) < ENTRY_SECONDS - 3600 then redis.call('EXPIRE', key, ENTRY_SECONDS) end
end

-- A cursor from before a loss of data means nothing, so such a node reads from the start.
local cursor = created_at == call.born and call.since or 0
local updates = {}
local after = string.format('(%d', cursor)
local page = redis.call('ZRANGEBYSCORE', revisions_key, after, '+inf', 'WITHSCORES', 'LIMIT', 0, call.page)
for index = 1, #page, 2 do
  cursor = tonumber(page[index + 1])
  updates[#updates + 1] = { page[index], redis.call('HGET', entries_key, page[index]) or '', cursor }
end
return { format, created_at, now, cursor, updates }
