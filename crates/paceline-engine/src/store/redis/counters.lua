-- Takes a batch of claims, each all or not at all, by this server's clock. It decides and charges, and returns what it
-- found; the caller works out remainders and waits from that. `call.rs` writes the argument and reads the reply.
--
-- Times are microseconds. One string holds a key's counters: the second until which it is kept, then a record of
-- (shape, a, b) for each limit, where a shape is 8 * seconds + kind:
--   BUCKET   a = units used times the period, b = as of when
--   WINDOW   a = units used, b = until when
--   SPACING  a = when the next turn is, b = the nanoseconds for a unit at the last
--   PAUSE    a = 0, b = until when the upstream has paused it
--   KEPT     a = a node, b = until when no other gets a turn
--   KEPT_FOR a = since when its request has waited, b = the time of a unit under that request's limits
-- A sliding window is a list of (time, units before, units after), and units in flight are a hash by node.
local BUCKET, WINDOW, SPACING, SLIDING, IN_FLIGHT, PAUSE, HOLD, HOLD_REQUEST = 1, 2, 3, 4, 5, 6, 7, 8 + 7
local RECORD, RECORD_SIZE = 'I4dd', 20
local command, pack, unpack_from, floor, ceil = redis.call, struct.pack, struct.unpack, math.floor, math.ceil

local call = cjson.decode(ARGV[1])
local now = call.now
if not now then
  local time = command('TIME')
  now = time[1] * 1e6 + time[2]
end
-- The caller has given up, and decided alone.
if now > call.deadline then return {} end

local function millis_until(time) return string.format('%d', ceil((time - now) / 1e3) + call.spare_millis) end

local function extend_expiry(key, time)
  local millis = millis_until(time)
  if command('PTTL', key) < tonumber(millis) then command('PEXPIRE', key, millis) end
end

-- Puts the records of `shapes` first. Those of other limits stay behind them, in case their plan comes back.
local function align_records(text, shapes)
  local records, aligned = {}, { text and text:sub(1, 4) or pack('<I4', 0) }
  for at = 5, text and #text or 0, RECORD_SIZE do
    records[unpack_from('<I4', text, at)] = text:sub(at, at + RECORD_SIZE - 1)
  end
  for _, shape in ipairs(shapes) do
    aligned[#aligned + 1] = records[shape] or pack('<' .. RECORD, shape, 0, 0)
    records[shape] = nil
  end
  for _, record in pairs(records) do aligned[#aligned + 1] = record end
  return table.concat(aligned)
end

local function charge_at(key, index) return unpack_from('<ddd', command('LINDEX', key, index)) end

-- How many of a log's charges come before the first that `is_reached`, which is nearly always one of the first.
local function count_until(key, length, is_reached)
  local low, high = 0, 1
  while high <= length and not is_reached(charge_at(key, high - 1)) do low, high = high, 2 * high end
  high = math.min(high - 1, length)
  while low < high do
    local middle = floor((low + high) / 2)
    if is_reached(charge_at(key, middle)) then high = middle else low = middle + 1 end
  end
  return low
end

local function read_log(log, key, period, time)
  local length = command('LLEN', key)
  local expired = count_until(key, length, function(at) return at + period > time end)
  if expired > 0 then command('LTRIM', key, expired, -1) end
  log.key, log.length, log.newest, log.base, log.used = key, length - expired, 0, 0, 0
  if log.length > 0 then
    local newest, _, total = charge_at(key, -1)
    log.base = select(2, charge_at(key, 0))
    log.newest, log.used = newest, total - log.base
  end
  return log
end

local function append(key, full_at, ...)
  command('RPUSH', key, ...)
  command('PEXPIRE', key, millis_until(full_at))
end

local function add_to_log(log, period, time, units)
  local at, total = math.max(time, log.newest), log.base + log.used
  append(log.key, at + period, pack('<ddd', at, total, total + units))
end

local function set_lease(key, units)
  if units == 0 then return command('HDEL', key, call.node) end
  command('HSET', key, call.node, pack('<dd', units, now + call.lease))
  extend_expiry(key, now + call.lease)
end

-- The units in flight on all nodes whose lease runs, and on this one.
local function read_leases(key)
  local leases, all, own = command('HGETALL', key), 0, 0
  for index = 1, #leases, 2 do
    local units, ends = unpack_from('<dd', leases[index + 1])
    if ends <= now then
      command('HDEL', key, leases[index])
    else
      all, own = all + units, leases[index] == call.node and units or own
    end
  end
  return all, own
end

-- Replaces the first records of a text that has been lined up, and keeps it until `full_at` at least.
local function write_records(key, text, full_at, records)
  local kept = math.max(unpack_from('<I4', text), ceil(full_at / 1e6))
  command('SET', key, pack('<I4', kept) .. records .. text:sub(5 + #records), 'PX', millis_until(kept * 1e6))
end

-- Makes a counter hold at least what a node knows of. Saying it twice changes nothing.
local function raise(key, shape, a, b, full_at, quantity)
  local kind, period = shape % 8, floor(shape / 8) * 1e6
  if full_at <= now then return end
  local text = align_records(command('GET', key), { shape })
  local _, own_a, own_b = unpack_from('<' .. RECORD, text, 5)
  if kind == BUCKET then
    local later = math.max(b, own_b)
    a, b = math.max(a - (later - b) * quantity, own_a - (later - own_b) * quantity), later
  elseif kind == PAUSE then
    b = math.max(b, own_b)
  elseif math.abs(b - own_b) < period / 2 then
    a, b = math.max(a, own_a), own_b
  elseif b < own_b then
    return
  end
  write_records(key, text, full_at, pack('<' .. RECORD, shape, a, b))
end

-- The same for a sliding window. Each step is a time, and the units in the window up to it.
local function raise_log(key, period, steps)
  local log, charges = read_log({}, key, period, now), {}
  local at, total = log.newest, log.base + log.used
  for _, step in ipairs(steps) do
    if step[1] + period > now and log.base + step[2] > total then
      at = math.max(at, step[1])
      charges[#charges + 1], total = pack('<ddd', at, total, log.base + step[2]), log.base + step[2]
    end
  end
  if #charges > 0 then append(key, at + period, unpack(charges)) end
end

-- Adds `change` units to an earlier charge on a bucket, a fixed window or the spacing. `Counter::amend` does the same.
local function amend(key, charge)
  local kind, period, change, expires = charge.kind, charge.period, charge.change, charge.expires
  local stored, shape = command('GET', key), 8 * period / 1e6 + kind
  if expires <= now and not (kind == BUCKET and change > 0) or change < 0 and not stored then return end
  local text, full_at = align_records(stored, { shape }), now + 1e6
  local _, a, b = unpack_from('<' .. RECORD, text, 5)
  if kind == BUCKET then
    if now > b then a, b = math.max(0, a - (now - b) * charge.quantity), now end
    if change > 0 then
      a = math.min(a + change * period, math.max(a, charge.capacity * period + call.max_debt * charge.quantity))
      full_at = math.max(full_at, b + a / charge.quantity)
    else
      a = math.max(0, a - math.min(-change * period, (expires - now) * charge.quantity))
    end
  elseif kind == WINDOW then
    if b <= now then a, b = 0, expires end
    if b >= expires + period / 2 then return end
    a, full_at = math.max(0, a + change), b
  else
    a = math.max(0, a - math.min(-change * charge.interval / 1e3, expires - now))
  end
  write_records(key, text, full_at, pack('<' .. RECORD, shape, a, b))
end

-- The same for a sliding window, whose later charges must all have their totals moved. `Log::amend` does the same.
local function amend_log(key, charge)
  if charge.expires <= now then return end
  local log, at, change = read_log({}, key, charge.period, now), charge.expires - charge.period, charge.change
  -- The caller's time is rounded up to a microsecond.
  local earlier = count_until(key, log.length, function(time) return time > at - 1 end)
  local later, charges = command('LRANGE', key, earlier, -1), {}
  local time, before, after, unmerged = at, log.base + log.used, log.base + log.used, 1
  if later[1] then
    local first
    first, before = unpack_from('<dd', later[1])
    after = before
    if change < 0 or first < at then time = first end
  end
  -- Charges of the same moment cannot be told apart, and so become one.
  while later[unmerged] and unpack_from('<d', later[unmerged]) == time do
    after, unmerged = select(3, unpack_from('<ddd', later[unmerged])), unmerged + 1
  end
  change = math.max(change, before - after)
  if change == 0 then return end
  if after + change > before then charges[1] = pack('<ddd', time, before, after + change) end
  for index = unmerged, #later do
    time, before, after = unpack_from('<ddd', later[index])
    charges[#charges + 1] = pack('<ddd', time, before + change, after + change)
  end
  if earlier == 0 then command('DEL', key) else command('LTRIM', key, 0, earlier - 1) end
  -- Lua can spread only some thousands of values over one command.
  for first = 1, #charges, 1000 do
    append(key, time + charge.period, unpack(charges, first, math.min(first + 999, #charges)))
  end
end

-- Keeps a scope for this node, unless it is kept for an older request of another. If `ends` has passed, it lets go.
local function set_hold(key, ends, since, unit_turn)
  local text, node = align_records(command('GET', key), { HOLD, HOLD_REQUEST }), tonumber(call.node, 16)
  local layout = '<' .. RECORD .. RECORD
  local _, holder, held_until, _, held_since = unpack_from(layout, text, 5)
  if ends <= now and not (held_until > now and holder == node and held_since == since) then return end
  if held_until > now and holder ~= node and held_since <= since then return end
  write_records(key, text, ends, pack(layout, HOLD, node, ends, HOLD_REQUEST, since, unit_turn))
end

for _, lease in ipairs(call.leases) do set_lease(KEYS[lease[1]], lease[2]) end
for _, charge in ipairs(call.amendments) do
  if charge.kind == SLIDING then amend_log(KEYS[charge.key], charge) else amend(KEYS[charge.key], charge) end
end
for _, least in ipairs(call.raises) do raise(KEYS[least[1]], unpack(least, 2)) end
for _, least in ipairs(call.logs) do raise_log(KEYS[least[1]], unpack(least, 2)) end
for _, kept in ipairs(call.keeps) do set_hold(KEYS[kept[1]], unpack(kept, 2)) end
for _, learned in ipairs(call.learned) do
  command('SET', KEYS[learned[1]], pack('<d', now) .. learned[2], 'PX', millis_until(now + learned[3]))
end

local claims, reply, replied = call.claims, { now }, 1
if #claims == 0 then return reply end
local stored, read, last = command('MGET', unpack(KEYS)), 0, #claims

while read < last do
  -- `count` equal claims are decided together.
  local claim_shape, count = call.forms[claims[read + 1]], claims[read + 2]
  local parts, time, first = claim_shape.parts, now, replied + 1
  read, replied = read + 2, first

  for p = 1, #parts do
    local part = parts[p]
    local shapes, place = part.shapes, claims[read + 1]
    local text = stored[place]
    local state = text and #text >= part.size and { unpack_from(part.layout, text) }
    for index = 1, state and #shapes or 0 do
      if state[3 * index - 1] ~= shapes[index] then state = false break end
    end
    if not state then
      part.blank = part.blank or align_records(false, shapes)
      text = text and align_records(text, shapes) or part.blank
      state = { unpack_from(part.layout, text) }
    end
    part.place, part.text, part.state, part.keys_from = place, text, state, read + 1
    read, replied = read + part.keys, replied + 1
    reply[replied] = text
    if claim_shape.horizon then
      local gap, interval = state[3] - now, part.limits[1].extra
      if gap > claim_shape.horizon and interval < state[4] / 2 then
        -- The limit has been raised since the last turn.
        state[3], state[4] = now + gap * interval / state[4], interval
        reply[replied] = pack(part.layout, unpack(state))
      end
      if state[7] > now + claim_shape.max_pause + 1e6 then
        -- It was paused under a longer `max_pause`. The second is room for the error of a node's clock.
        state[7] = now + claim_shape.max_pause
        reply[replied] = pack(part.layout, unpack(state))
        stored[place] = reply[replied] .. text:sub(part.size + 1)
        command('SET', KEYS[place], stored[place], 'KEEPTTL')
      end
      if state[10] > now and part.unit_turn < state[13] / 2 then
        -- It was kept for a wait that a raised limit has ended.
        state[10] = 0
        reply[replied] = pack(part.layout, unpack(state))
      end
      if state[10] > now and state[9] ~= tonumber(call.node, 16) then count = 0 end
      -- A paced claim is given the next turn, if that is soon.
      time, replied = math.max(time, state[3], state[7]), replied + 1
      reply[replied] = stored[claims[read]] or ''
    end
  end
  if claim_shape.horizon then
    if time > now + claim_shape.horizon or count == 0 then time, count = now, 0 end
    replied = replied + 1
    reply[replied] = ceil(time)
  end

  for p = 1, #parts do
    local part, fit = parts[p], count
    local state, limits, cost = part.state, part.limits, part.cost
    for index = 1, #limits do
      local limit = limits[index]
      local kind, a, available, step = limit.kind, limit.field, math.huge, cost
      if kind == BUCKET then
        local used, at = state[a], state[a + 1]
        if time > at then
          used = used - (time - at) * limit.quantity
          if used < 0 then used = 0 end
          state[a], state[a + 1] = used, time
        end
        available, step = limit.capacity * limit.period - used, cost * limit.period
      elseif kind == WINDOW then
        if state[a + 1] <= time then
          local ends = claim_shape.horizon and now + limit.extra or time + limit.period - math.fmod(time, limit.period)
          -- Pacing nodes differ a little on where the upstream's window ends, and that must not open a second one.
          if ends < state[a + 1] + limit.period / 2 or ends <= time then ends = ends + limit.period end
          state[a], state[a + 1] = 0, ends
        end
        available = limit.capacity - state[a]
      elseif kind == SLIDING then
        available = limit.capacity - read_log(limit, KEYS[claims[part.keys_from + a]], limit.period, time).used
      elseif kind == IN_FLIGHT then
        limit.key = KEYS[claims[part.keys_from + a]]
        limit.used, limit.own = read_leases(limit.key)
        available = limit.capacity - limit.used
      end
      if fit * step > available then fit = available > 0 and floor(available / step) or 0 end
    end
    part.fit = fit
    if not part.shadow then count = fit end
  end
  reply[first] = count

  for p = 1, #parts do
    local part, cost = parts[p], parts[p].cost
    local state, limits, units, full_at = part.state, part.limits, cost * (part.fit < count and part.fit or count), 0
    for index = 1, #limits do
      local limit = limits[index]
      local kind, a, limit_full_at = limit.kind, limit.field, 0
      if kind == BUCKET then
        state[a] = state[a] + units * limit.period
        limit_full_at = state[a] > 0 and state[a + 1] + state[a] / limit.quantity or 0
      elseif kind == WINDOW then
        state[a] = state[a] + units
        limit_full_at = state[a] > 0 and state[a + 1] + (claim_shape.horizon and limit.period or 0) or 0
      elseif kind == SPACING then
        if units * limit.extra > 0 then state[a], state[a + 1] = time + units * limit.extra / 1e3, limit.extra end
        limit_full_at = state[a]
        -- What was kept for this node has served, and that must be written even if nothing else is.
        if units > 0 and state[10] > now then state[10], limit_full_at = 0, math.max(limit_full_at, now) end
      elseif kind == SLIDING then
        -- Of the log, the caller needs only the charge that the next claim would wait for.
        local excess, at, total = limit.used + units + cost - limit.capacity, 0, limit.base
        if excess > 0 and excess <= limit.used then
          local function is_enough(_, _, after) return after - limit.base >= excess end
          local charge = { charge_at(limit.key, count_until(limit.key, limit.length, is_enough)) }
          at, total = charge[1], charge[3]
        end
        reply[replied + 1], reply[replied + 2] = ceil(at), total - limit.base
        reply[replied + 3], reply[replied + 4], replied = ceil(limit.newest), limit.used, replied + 4
        if units > 0 then add_to_log(limit, limit.period, time + limit.extra, units) end
        if claim_shape.brief then command('PEXPIRE', limit.key, millis_until(now + math.min(claim_shape.brief, limit.period))) end
        if units == 0 and limit.used > 0 and not claim_shape.brief then extend_expiry(limit.key, limit.newest + limit.period) end
      else
        reply[replied + 1], replied = limit.used, replied + 1
        if units > 0 then set_lease(limit.key, limit.own + units) end
      end
      if limit_full_at > full_at then full_at = limit_full_at end
    end

    if claim_shape.brief and full_at > now + claim_shape.brief then full_at = now + claim_shape.brief end
    local is_extended = full_at > now and full_at > state[1] * 1e6
    if is_extended or full_at > 0 and stored[part.place] then
      if is_extended then state[1] = ceil(full_at / 1e6) end
      local text = pack(part.layout, unpack(state))
      if #part.text > part.size then text = text .. part.text:sub(part.size + 1) end
      stored[part.place] = text
      if is_extended then
        command('SET', KEYS[part.place], text, 'PX', millis_until(state[1] * 1e6))
      else
        -- It keeps the expiry, and costs half of a SET.
        command('SETRANGE', KEYS[part.place], '0', text)
      end
    end
  end
end
return reply
