std = "luajit"
globals = { "done", "init", "request" }
read_globals = { "wrk" }
