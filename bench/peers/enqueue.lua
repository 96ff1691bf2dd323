-- For wrk: 500-byte messages, each to a new recipient, from as many senders as its argument says.
local senders, sent = 0, 0
local padding = string.rep("x", 400)

function init(args)
  senders = tonumber(args[1])
  math.randomseed(os.time())
end

function request()
  sent = sent + 1
  local recipient = math.random(9999999)
  local message = string.format(
    '{"from":"+1555%07d","to":"+1556%07d","externalId":"m%d","text":{"body":"%s"}}',
    sent * 4099 % senders,
    recipient,
    recipient,
    padding
  )
  return wrk.format("POST", "/v2/whatsapp/messages", { ["X-API-Key"] = "bench" }, message)
end
