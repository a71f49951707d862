# Each target makes the virtual environment that it needs, and updates it when pyproject.toml changes.
PYTHON ?= python3
REDIS_SERVER ?= redis-server
export REDIS_SERVER

STYLUA ?= npx --yes @johnnymorganz/stylua-bin@2.5.2
LUA = funcgraph_dist/storage/redis/lua
QUICK = tests/codec tests/func tests/pregel tests/futures tests/replay tests/calls tests/storage/test_store.py \
	$(patsubst %,tests/runs/test_%.py,interrupts nested state streams)

.PHONY: demo quick test test-tools lint lint-lua format luacheck bench chaos redis
.PRECIOUS: .venv-%/installed

# make demo FOLDER=path/to/texts
demo: .venv-demo/installed
	@.venv-demo/bin/python -m examples.digest $${FOLDER:+"$$FOLDER"}

# The main paths, in both modes, on one shared fleet.
quick: redis .venv-test/installed
	.venv-test/bin/python -m pytest -q -m "not slow" $(QUICK) $(ARGS)

# make test ARGS="-k store"
test: redis .venv-test/installed
	.venv-test/bin/python -m pytest -n 3 -ra -m "not tools" $(ARGS)

# The dashboard in headless Chromium, and `docker-compose config`. Both programs must be on the PATH.
test-tools: redis .venv-test/installed
	.venv-test/bin/python -m pytest -ra -m tools $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache

# The files share their locals, so luacheck reads the library as Redis does. Its line numbers are of build/library.lua.
lint-lua: luacheck .venv-test/installed
	@mkdir -p build
	.venv-test/bin/python -c 'from funcgraph_dist.storage.redis import library; print(library._library()[1])' > build/library.lua
	luacheck --quiet build/library.lua
	$(STYLUA) --check $(LUA)

format: .venv-test/installed
	.venv-test/bin/ruff check --select I --fix .
	.venv-test/bin/ruff format .
	$(STYLUA) $(LUA)

bench: redis .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

chaos: redis .venv-test/installed
	.venv-test/bin/python -m tests.chaos $(ARGS)

.venv-%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

redis:
	@command -v "$$REDIS_SERVER" >/dev/null && exit 0; \
	echo "$$REDIS_SERVER is needed, and was not found."; \
	if [ "$$REDIS_SERVER" != redis-server ]; then \
		echo "Correct REDIS_SERVER, or unset it."; exit 1; \
	elif command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		echo "Installing it with apt."; \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server; \
	elif command -v brew >/dev/null; then \
		echo "Installing it with Homebrew."; brew install redis; \
	elif command -v apt-get >/dev/null; then \
		echo "Run: sudo apt-get install redis-server"; exit 1; \
	elif command -v dnf >/dev/null; then \
		echo "Run: sudo dnf install redis"; exit 1; \
	elif command -v apk >/dev/null; then \
		echo "Run: sudo apk add redis"; exit 1; \
	else \
		echo "Install Redis 7 or later, or Valkey, and run: make test REDIS_SERVER=/path/to/the/server"; exit 1; \
	fi

luacheck:
	@command -v luacheck >/dev/null && exit 0; \
	echo "luacheck is needed, and was not found. Run one of these:"; \
	echo "  sudo apt-get install lua-check"; echo "  brew install luacheck"; echo "  luarocks install luacheck"; exit 1
