-- The usual way to limit in Redis: one script call for each request. A bucket of ARGV[1] a second, as the time at which
-- it is full again, and ARGV[2] in each hour, both in one string. Returns whether it is admitted, and what is left.
local time, secondly, hourly = redis.call('TIME'), tonumber(ARGV[1]), tonumber(ARGV[2])
local now, hour = time[1] * 1e6 + time[2], math.floor(time[1] / 3600)
local stored, full_at, counted_hour, used = redis.call('GET', KEYS[1]), 0, hour, 0
if stored then full_at, counted_hour, used = struct.unpack('<dI4I4', stored) end
if counted_hour ~= hour then used = 0 end
full_at = math.max(full_at, now) + 1e6 / secondly
if used >= hourly or full_at > now + 1e6 then return { 0, hourly - used } end
redis.call('SET', KEYS[1], struct.pack('<dI4I4', full_at, hour, used + 1), 'EX', '3600')
return { 1, hourly - used - 1 }
