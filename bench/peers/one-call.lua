-- The usual way to limit in Redis: one script call for each request. A bucket, as the time at which it is full again,
-- and a count for the hour, both in one string. The benchmark writes its limits into the first line.
local secondly, hourly = 200, 10000
local time = redis.call('TIME')
local now, hour = time[1] * 1e6 + time[2], math.floor(time[1] / 3600)
local stored, full_at, counted_hour, used = redis.call('GET', KEYS[1]), 0, hour, 0
if stored then full_at, counted_hour, used = struct.unpack('<dI4I4', stored) end
if counted_hour ~= hour then used = 0 end
full_at = (full_at > now and full_at or now) + 1e6 / secondly
if used >= hourly or full_at > now + 1e6 then return { 0, hourly - used } end
redis.call('SET', KEYS[1], struct.pack('<dI4I4', full_at, hour, used + 1), 'EX', '3600')
return { 1, hourly - used - 1 }
