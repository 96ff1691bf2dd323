-- Takes a batch of claims by this server's clock, each all or nothing. The script decides and charges, and returns the
-- usage that it found, from which the node works out remainders and waits. `call.rs` and `claim_shape.rs` write the
-- argument, and `reply.rs` reads the reply.
--
-- Times are microseconds. One string holds a scope's counters. The string starts with the second at which it expires,
-- followed by records of (shape, a, b). A record's shape is 8 * seconds + kind, and the kind says what a and b hold:
--   BUCKET        a = the units used times the period   b = when a was last refilled
--   WINDOW        a = the units used                    b = when the window ends
--   SPACING       a = when the next turn is due         b = the nanoseconds for a unit at the last turn
--   PAUSE         a = 0                                 b = when the upstream's pause ends
--   HOLD          a = the node that has the hold        b = when the hold expires
--   HOLD_REQUEST  a = when the holder began to wait     b = the refill time of a unit under the holder's limits
-- A sliding window is a list of charges, each (time, running total before, running total after). Units in flight are a
-- hash from each node to (units, end of the lease).
--
-- In the argument, `forms` are the claim shapes, `brief` is a claim shape's cap on the TTL, and `keeps` are the holds.
-- Only the shape of a paced claim has a `horizon`.
local BUCKET = 1
local WINDOW = 2
local SPACING = 3
local SLIDING = 4
local IN_FLIGHT = 5
local PAUSE = 6
local HOLD = 7
local HOLD_REQUEST = 8 + 7
local RECORD = 'I4dd'
local RECORD_SIZE = 20
-- These are indexes into an unpacked string. The first four records of a paced scope are always SPACING, PAUSE, HOLD
-- and HOLD_REQUEST.
local KEY_EXPIRY = 1
local NEXT_TURN = 3
local LAST_INTERVAL = 4
local PAUSED_UNTIL = 7
local HOLDER = 9
local HELD_UNTIL = 10
local HOLD_UNIT_TURN = 13

local command = redis.call
local pack = struct.pack
local unpack_from = struct.unpack
local floor = math.floor
local ceil = math.ceil

local call = cjson.decode(ARGV[1])
local now = call.now
if not now then
  local time = command('TIME')
  now = time[1] * 1e6 + time[2]
end
-- After the deadline the node has timed out and decided locally, so the call must not charge anything.
if now > call.deadline then return {} end

local function millis_until(time) return string.format('%d', ceil((time - now) / 1e3) + call.spare_millis) end

-- Makes a key last until `time` at least.
local function extend_expiry(key, time)
  local millis = millis_until(time)
  if command('PTTL', key) < tonumber(millis) then command('PEXPIRE', key, millis) end
end

-- Returns `text` with the records of `shapes` first and in that order, and adds blank records for missing shapes. The
-- records of other limits stay at the end, in case their plan comes back.
local function align_records(text, shapes)
  local records = {}
  local aligned = { text and text:sub(1, 4) or pack('<I4', 0) }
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

-- Returns the time of one charge in a log, and the running totals before and after that charge.
local function charge_at(key, index) return unpack_from('<ddd', command('LINDEX', key, index)) end

-- Counts the charges of a log that come before the first charge for which `is_reached` is true. That charge is nearly
-- always near the head, so this is an exponential search.
local function count_until(key, length, is_reached)
  local low = 0
  local high = 1
  while high <= length and not is_reached(charge_at(key, high - 1)) do low, high = high, 2 * high end
  high = math.min(high - 1, length)
  while low < high do
    local middle = floor((low + high) / 2)
    if is_reached(charge_at(key, middle)) then high = middle else low = middle + 1 end
  end
  return low
end

-- Trims the charges that have expired by `time`, and describes the rest in the table `log`. `base` is the running total
-- before the oldest charge.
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

-- Appends packed charges to a log, and makes the log expire at `full_at`.
local function append(key, full_at, ...)
  command('RPUSH', key, ...)
  command('PEXPIRE', key, millis_until(full_at))
end

-- Charges `units` to a log, no earlier than its newest charge, so that the log stays sorted.
local function add_to_log(log, period, time, units)
  local at = math.max(time, log.newest)
  local total = log.base + log.used
  append(log.key, at + period, pack('<ddd', at, total, total + units))
end

-- Sets the calling node's total units in flight, and renews its lease.
local function set_lease(key, units)
  if units == 0 then return command('HDEL', key, call.node) end
  command('HSET', key, call.node, pack('<dd', units, now + call.lease))
  extend_expiry(key, now + call.lease)
end

-- Returns the units in flight on all nodes, and those on the calling node. Expired leases are deleted.
local function read_leases(key)
  local leases = command('HGETALL', key)
  local all = 0
  local own = 0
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

-- Stores an aligned `text` with its first records replaced by `records`, and keeps the key until `full_at` at least.
local function write_records(key, text, full_at, records)
  local expiry = math.max(unpack_from('<I4', text), ceil(full_at / 1e6))
  command('SET', key, pack('<I4', expiry) .. records .. text:sub(5 + #records), 'PX', millis_until(expiry * 1e6))
end

-- Raises a record to at least the usage or the pause that a node knows of. The operation is idempotent. Two fixed
-- windows whose ends are less than half a period apart count as the same window.
local function raise(key, shape, a, b, full_at, quantity)
  local kind = shape % 8
  local period = floor(shape / 8) * 1e6
  if full_at <= now then return end
  local text = align_records(command('GET', key), { shape })
  local _, stored_a, stored_b = unpack_from('<' .. RECORD, text, 5)
  if kind == BUCKET then
    local later = math.max(b, stored_b)
    a, b = math.max(a - (later - b) * quantity, stored_a - (later - stored_b) * quantity), later
  elseif kind == PAUSE then
    b = math.max(b, stored_b)
  elseif math.abs(b - stored_b) < period / 2 then
    a, b = math.max(a, stored_a), stored_b
  elseif b < stored_b then
    return
  end
  write_records(key, text, full_at, pack('<' .. RECORD, shape, a, b))
end

-- Raises a sliding window in the same way. Each step is a time, and the units in the window up to that time.
local function raise_log(key, period, steps)
  local log = read_log({}, key, period, now)
  local charges = {}
  local at = log.newest
  local total = log.base + log.used
  for _, step in ipairs(steps) do
    if step[1] + period > now and log.base + step[2] > total then
      at = math.max(at, step[1])
      charges[#charges + 1], total = pack('<ddd', at, total, log.base + step[2]), log.base + step[2]
    end
  end
  if #charges > 0 then append(key, at + period, unpack(charges)) end
end

-- Adds `change` units to an earlier charge on a bucket, a fixed window or the spacing. This mirrors `Counter::amend`.
local function amend(key, charge)
  local kind = charge.kind
  local period = charge.period
  local change = charge.change
  local expires = charge.expires
  local stored = command('GET', key)
  local shape = 8 * period / 1e6 + kind
  if expires <= now and not (kind == BUCKET and change > 0) or change < 0 and not stored then return end
  local text = align_records(stored, { shape })
  local full_at = now + 1e6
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

-- Amends a charge in a sliding window, and shifts the running totals of all later charges. This mirrors `Log::amend`.
local function amend_log(key, charge)
  if charge.expires <= now then return end
  local log = read_log({}, key, charge.period, now)
  local at = charge.expires - charge.period
  local change = charge.change
  -- The node's time for the charge was rounded up to a microsecond, so the search starts a microsecond earlier.
  local earlier = count_until(key, log.length, function(time) return time > at - 1 end)
  local later = command('LRANGE', key, earlier, -1)
  local charges = {}
  local time = at
  local before = log.base + log.used
  local after = log.base + log.used
  local unmerged = 1
  if later[1] then
    local first
    first, before = unpack_from('<dd', later[1])
    after = before
    if change < 0 or first < at then time = first end
  end
  -- Charges of the same moment cannot be told apart, so they are merged.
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
  -- Lua can unpack only a few thousand values into one command.
  for first = 1, #charges, 1000 do
    append(key, time + charge.period, unpack(charges, first, math.min(first + 999, #charges)))
  end
end

-- Gives the calling node a hold on a scope, unless another node has a hold for a request that is at least as old. If
-- `ends` has passed, the function releases the hold that the same request placed.
local function set_hold(key, ends, since, unit_turn)
  local text = align_records(command('GET', key), { HOLD, HOLD_REQUEST })
  local node = tonumber(call.node, 16)
  local layout = '<' .. RECORD .. RECORD
  local _, holder, held_until, _, held_since = unpack_from(layout, text, 5)
  if ends <= now and not (held_until > now and holder == node and held_since == since) then return end
  if held_until > now and holder ~= node and held_since <= since then return end
  write_records(key, text, ends, pack(layout, HOLD, node, ends, HOLD_REQUEST, since, unit_turn))
end

-- All other operations run before the claims, so that the claims see released units and refunds.
for _, lease in ipairs(call.leases) do set_lease(KEYS[lease[1]], lease[2]) end
for _, charge in ipairs(call.amendments) do
  if charge.kind == SLIDING then amend_log(KEYS[charge.key], charge) else amend(KEYS[charge.key], charge) end
end
for _, args in ipairs(call.raises) do raise(KEYS[args[1]], unpack(args, 2)) end
for _, args in ipairs(call.logs) do raise_log(KEYS[args[1]], unpack(args, 2)) end
for _, args in ipairs(call.keeps) do set_hold(KEYS[args[1]], unpack(args, 2)) end
for _, learned in ipairs(call.learned) do
  command('SET', KEYS[learned[1]], pack('<d', now) .. learned[2], 'PX', millis_until(now + learned[3]))
end

-- `claims` is a flat list that has, for each claim, the index of its shape, its count, and the indexes of its keys.
local claims = call.claims
local reply = { now }
local reply_size = 1
if #claims == 0 then return reply end
-- `stored` caches every string. Writes below update the cache, because later claims may use the same keys.
local stored = command('MGET', unpack(KEYS))
local cursor = 0
local last = #claims

while cursor < last do
  -- `count` equal claims are decided together.
  local claim_shape = call.forms[claims[cursor + 1]]
  local count = claims[cursor + 2]
  local parts = claim_shape.parts
  local time = now
  local count_index = reply_size + 1
  cursor, reply_size = cursor + 2, count_index

  -- Step 1 unpacks each part's string into `state`, and for a paced claim finds the time of its turn.
  for part_index = 1, #parts do
    local part = parts[part_index]
    local shapes = part.shapes
    local key_index = claims[cursor + 1]
    local text = stored[key_index]
    local state = text and #text >= part.size and { unpack_from(part.layout, text) }
    for index = 1, state and #shapes or 0 do
      if state[3 * index - 1] ~= shapes[index] then state = false break end
    end
    if not state then
      part.blank = part.blank or align_records(false, shapes)
      text = text and align_records(text, shapes) or part.blank
      state = { unpack_from(part.layout, text) }
    end
    part.key_index, part.text, part.state, part.keys_from = key_index, text, state, cursor + 1
    cursor, reply_size = cursor + part.keys, reply_size + 1
    reply[reply_size] = text
    if claim_shape.horizon then
      local gap = state[NEXT_TURN] - now
      local interval = part.limits[1].extra
      if gap > claim_shape.horizon and interval < state[LAST_INTERVAL] / 2 then
        -- The limit has been raised since the last turn, so the gap shrinks in proportion.
        state[NEXT_TURN], state[LAST_INTERVAL] = now + gap * interval / state[LAST_INTERVAL], interval
        reply[reply_size] = pack(part.layout, unpack(state))
      end
      if state[PAUSED_UNTIL] > now + claim_shape.max_pause + 1e6 then
        -- The scope was paused under a longer `max_pause`. The extra second allows for the error of a node's clock.
        state[PAUSED_UNTIL] = now + claim_shape.max_pause
        reply[reply_size] = pack(part.layout, unpack(state))
        stored[key_index] = reply[reply_size] .. text:sub(part.size + 1)
        command('SET', KEYS[key_index], stored[key_index], 'KEEPTTL')
      end
      if state[HELD_UNTIL] > now and part.unit_turn < state[HOLD_UNIT_TURN] / 2 then
        -- The hold was placed under a much lower limit, so the wait that it covered is over.
        state[HELD_UNTIL] = 0
        reply[reply_size] = pack(part.layout, unpack(state))
      end
      -- Another node's hold denies the claim.
      if state[HELD_UNTIL] > now and state[HOLDER] ~= tonumber(call.node, 16) then count = 0 end
      -- A paced claim is given the next turn, if that turn is within the horizon.
      time, reply_size = math.max(time, state[NEXT_TURN], state[PAUSED_UNTIL]), reply_size + 1
      reply[reply_size] = stored[claims[cursor]] or ''
    end
  end
  if claim_shape.horizon then
    if time > now + claim_shape.horizon or count == 0 then time, count = now, 0 end
    reply_size = reply_size + 1
    reply[reply_size] = ceil(time)
  end

  -- Step 2 lowers `count` to the number of claims that fit under every limit. A shadow part lowers only its own `fit`.
  for part_index = 1, #parts do
    local part = parts[part_index]
    local fit = count
    local state = part.state
    local limits = part.limits
    local cost = part.cost
    for index = 1, #limits do
      local limit = limits[index]
      local kind = limit.kind
      local field = limit.field
      local available = math.huge
      local per_claim = cost
      if kind == BUCKET then
        local used = state[field]
        local at = state[field + 1]
        if time > at then
          used = used - (time - at) * limit.quantity
          if used < 0 then used = 0 end
          state[field], state[field + 1] = used, time
        end
        available, per_claim = limit.capacity * limit.period - used, cost * limit.period
      elseif kind == WINDOW then
        if state[field + 1] <= time then
          local ends = claim_shape.horizon and now + limit.extra or time + limit.period - math.fmod(time, limit.period)
          -- Nodes differ a little on when the upstream's window ends, which must not open a second window.
          if ends < state[field + 1] + limit.period / 2 or ends <= time then ends = ends + limit.period end
          state[field], state[field + 1] = 0, ends
        end
        available = limit.capacity - state[field]
      elseif kind == SLIDING then
        available = limit.capacity - read_log(limit, KEYS[claims[part.keys_from + field]], limit.period, time).used
      elseif kind == IN_FLIGHT then
        limit.key = KEYS[claims[part.keys_from + field]]
        limit.used, limit.own = read_leases(limit.key)
        available = limit.capacity - limit.used
      end
      if fit * per_claim > available then fit = available > 0 and floor(available / per_claim) or 0 end
    end
    part.fit = fit
    if not part.shadow then count = fit end
  end
  reply[count_index] = count

  -- Step 3 charges the admitted claims, and writes each part's string back.
  for part_index = 1, #parts do
    local part = parts[part_index]
    local cost = parts[part_index].cost
    local state = part.state
    local limits = part.limits
    local units = cost * (part.fit < count and part.fit or count)
    local full_at = 0
    for index = 1, #limits do
      local limit = limits[index]
      local kind = limit.kind
      local field = limit.field
      local limit_full_at = 0
      if kind == BUCKET then
        state[field] = state[field] + units * limit.period
        limit_full_at = state[field] > 0 and state[field + 1] + state[field] / limit.quantity or 0
      elseif kind == WINDOW then
        state[field] = state[field] + units
        limit_full_at = state[field] > 0 and state[field + 1] + (claim_shape.horizon and limit.period or 0) or 0
      elseif kind == SPACING then
        if units * limit.extra > 0 then
          state[field], state[field + 1] = time + units * limit.extra / 1e3, limit.extra
        end
        limit_full_at = state[field]
        -- This node has used its hold. The release must be written even if nothing else has changed.
        if units > 0 and state[HELD_UNTIL] > now then
          state[HELD_UNTIL], limit_full_at = 0, math.max(limit_full_at, now)
        end
      elseif kind == SLIDING then
        -- The node needs only two points of the log: the charge that the next claim would wait for, and the newest.
        local excess = limit.used + units + cost - limit.capacity
        local at = 0
        local total = limit.base
        if excess > 0 and excess <= limit.used then
          local function is_enough(_, _, after) return after - limit.base >= excess end
          local charge = { charge_at(limit.key, count_until(limit.key, limit.length, is_enough)) }
          at, total = charge[1], charge[3]
        end
        reply[reply_size + 1], reply[reply_size + 2] = ceil(at), total - limit.base
        reply[reply_size + 3], reply[reply_size + 4], reply_size = ceil(limit.newest), limit.used, reply_size + 4
        if units > 0 then add_to_log(limit, limit.period, time + limit.extra, units) end
        if claim_shape.brief then
          command('PEXPIRE', limit.key, millis_until(now + math.min(claim_shape.brief, limit.period)))
        end
        if units == 0 and limit.used > 0 and not claim_shape.brief then
          extend_expiry(limit.key, limit.newest + limit.period)
        end
      else
        reply[reply_size + 1], reply_size = limit.used, reply_size + 1
        if units > 0 then set_lease(limit.key, limit.own + units) end
      end
      if limit_full_at > full_at then full_at = limit_full_at end
    end

    if claim_shape.brief and full_at > now + claim_shape.brief then full_at = now + claim_shape.brief end
    local is_extended = full_at > now and full_at > state[KEY_EXPIRY] * 1e6
    if is_extended or full_at > 0 and stored[part.key_index] then
      if is_extended then state[KEY_EXPIRY] = ceil(full_at / 1e6) end
      local text = pack(part.layout, unpack(state))
      if #part.text > part.size then text = text .. part.text:sub(part.size + 1) end
      stored[part.key_index] = text
      if is_extended then
        command('SET', KEYS[part.key_index], text, 'PX', millis_until(state[KEY_EXPIRY] * 1e6))
      else
        -- SETRANGE keeps the key's expiry, and costs half as much as SET.
        command('SETRANGE', KEYS[part.key_index], '0', text)
      end
    end
  end
end
return reply
