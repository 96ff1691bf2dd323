-- For wrk: 500-byte messages, each to a new recipient, from as many senders as its argument says.
local senders, sent, template = 0, 0, nil

function init(args)
  senders = tonumber(args[1])
  math.randomseed(os.time())
  -- Each mark is as long as what replaces it, so the head is made once: wrk shares the cores with what it times.
  local message = '{"from":"+1555#######","to":"+1556#######","externalId":"m#######","text":{"body":"'
    .. string.rep("x", 400)
    .. '"}}'
  template = wrk.format("POST", "/v2/whatsapp/messages", { ["X-API-Key"] = "bench" }, message):gsub("#######", "%%07d")
end

function request()
  sent = sent + 1
  local recipient = math.random(9999999)
  return string.format(template, sent * 4099 % senders, recipient, recipient)
end
