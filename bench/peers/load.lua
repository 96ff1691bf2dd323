-- For wrk: text messages from 10,000 senders. The last line that it prints has the figures.
local SENDERS = 10000
local prepared, sent = {}, 0

function init()
  for sender = 0, SENDERS - 1 do
    local message = string.format(
      '{"to":"+15550209999","from":"+1555%07d","type":"text","text":{"body":"%s"}}',
      sender * 4099 % SENDERS,
      string.rep("Lorem ipsum. ", 10)
    )
    prepared[sender] = wrk.format("POST", "/send", { ["Content-Type"] = "application/json" }, message)
  end
end

function request()
  sent = sent + 1
  return prepared[sent % SENDERS]
end

function done(totals, latency)
  local errors = totals.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  print(table.concat({ totals.requests, errors.status, broken, latency:percentile(99) }, " "))
end
