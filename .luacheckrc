std = "luajit"
files["bench/peers"] = { globals = { "done", "init", "request" }, read_globals = { "wrk" } }
for _, scripts in ipairs({ "crates/paceline-engine/src/store/redis", "bench/peers/one-call.lua" }) do
  files[scripts] = { read_globals = { "ARGV", "KEYS", "cjson", "redis", "struct" } }
end
