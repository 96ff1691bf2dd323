-- For wrk: text messages from many senders. Its arguments are the path, the number of senders, the bytes of text, and
-- any further header; each sender has a key of its own if that is "X-API-Key". The last line printed has the figures.
local prepared, sent = {}, 0

function init(args)
  local path, senders, size, extra = args[1], tonumber(args[2]), tonumber(args[3]), args[4]
  local text = string.rep("Lorem ipsum. ", size / 13)
  for sender = 1, senders do
    local number = sender * 4099 % senders
    local headers = { ["Content-Type"] = "application/json" }
    if extra then headers[extra] = extra == "Connection" and "close" or "key-" .. number end
    local message = '{"to":"+15550209999","type":"text","text":{"body":"%s"},"from":"+1555%07d"}'
    prepared[sender] = wrk.format("POST", path, headers, string.format(message, text, number))
  end
end

function request()
  sent = sent % #prepared + 1
  return prepared[sent]
end

function done(totals, latency)
  local errors = totals.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  print(table.concat({ totals.requests, errors.status, broken, latency:percentile(99) }, " "))
end
