-- Redis runs Lua 5.1, and adds these names to it.
std = 'lua51'
read_globals = { 'redis', 'cjson', 'cmsgpack', 'struct' }

-- StyLua keeps code to 120 columns, but it leaves comments as they are.
max_line_length = 120
