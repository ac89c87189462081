# Every target sets up what it needs, in .venv. For example: make run ARGS="--port 9000"
PYTHON ?= python3
CONFIG ?= config.example.yaml
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: run test test-interop test-granite test-vision test-lowest lint bench llama browser clean

run: .venv/embedded.installed
	$(BIN)/tokenweir serve $(CONFIG) $(ARGS)

test: .venv/dev.installed
	$(BIN)/python -m pytest --ignore=tests/interop $(ARGS)

# Real servers and clients, installed into .tools. Needs npm, micromamba, a browser, and for
# the agents `unshare` and `ip`.
INTEROP := llama redis postgres dynamo clients aiperf node agents agent-sdks geckodriver
test-interop: .venv/dev.installed $(INTEROP:%=.tools/%.installed) browser
	$(BIN)/python -m pytest -m 'not granite and not vision' tests/interop $(ARGS)

# The agents and their SDKs on the embedded engine, with a real model that calls tools.
test-granite: .venv/dev.installed .tools/agents.installed .tools/agent-sdks.installed
	$(BIN)/python -m pytest -m granite tests/interop $(ARGS)

# A real vision model on drawn pictures, beside llama-server.
test-vision: .venv/dev.installed .tools/llama.installed .tools/smolvlm.installed
	$(BIN)/python -m pytest tests/interop/test_vision.py $(ARGS)

# The oldest release that pyproject.toml allows of each library, on tests that use every one.
LOWEST_TESTS := $(addprefix tests/,$(addsuffix .py,plugins/test_cache plugins/test_otel \
	plugins/test_validate config/test_config engine/test_engine_guided engine/test_model_sources \
	engine/test_pictures \
	pipeline/test_forwarding pipeline/test_keys backends/test_network \
	backends/test_httptools_connection supervisor/test_operations interop/test_redis \
	interop/test_postgres))
test-lowest: .tools/lowest.installed .tools/redis.installed .tools/postgres.installed
	.tools/lowest/bin/python -m pytest -m 'not model' $(LOWEST_TESTS) $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

PEERS := llama-server nginx vllm-router sglang-router litellm claude-code-router
bench: .venv/dev.installed .tools/smolvlm.installed $(PEERS:%=.tools/%.installed)
	$(BIN)/python bench/proxy.py $(ARGS)
	$(BIN)/python bench/features.py
	$(BIN)/python bench/translation.py
	$(BIN)/python bench/large_requests.py
	$(BIN)/python bench/usage_report.py
	$(BIN)/python bench/scheduler.py
	$(BIN)/python bench/steps.py
	$(BIN)/python bench/engine.py
	$(BIN)/python bench/engine.py --agents --model hf:ibm-granite/granite-4.0-350m
	$(BIN)/python bench/engine_eviction.py
	$(BIN)/python bench/engine_endpoints.py
	$(BIN)/python bench/engine_images.py

clean:
	rm -rf .venv .tools dist

.venv/created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tokenweir needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@touch $@

# Runs every time, to notice a new GPU or CMAKE_ARGS. It returns at once if there is none.
llama: .venv/created
	@$(BIN)/python scripts/install_llama.py

.venv/embedded.installed: pyproject.toml | llama
	@echo "Installing tokenweir and its libraries into .venv"
	@$(PIP) install --quiet --editable '.[embedded]'
	@touch $@

.venv/dev.installed: .venv/embedded.installed
	@echo "Installing the test and lint tools into .venv"
	@$(PIP) install --quiet --editable '.[embedded,otel,postgres,redis,dev]'
	@touch $@

# Made anew, since an installer keeps a newer release that is already there.
.tools/lowest.installed: pyproject.toml
	rm -rf .tools/lowest
	$(call environment,lowest,uv)
	.tools/lowest/bin/python scripts/install_llama.py
	.tools/lowest/bin/uv pip install --quiet --python .tools/lowest --resolution lowest-direct \
		--editable . --requirements pyproject.toml $(addprefix --extra ,embedded otel postgres redis test)
	@touch $@

.tools/llama.installed:
	@mkdir -p .tools
	command -v llama-server || micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/llama" \
		--channel conda-forge 'llama.cpp=*=cpu*'
	@touch $@

# Any Chromium or Chrome on PATH will do, with its driver, and any Firefox. Root on Debian gets
# them installed.
browser:
	@{ command -v chromedriver && { command -v firefox-esr || command -v firefox; }; } >/dev/null || { \
		[ "$$(id -u)" = 0 ] && apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
			chromium chromium-driver firefox-esr; \
	} || { echo "The inspector's tests need Chromium, chromedriver and Firefox on PATH"; exit 1; }

.tools/geckodriver.installed:
	@mkdir -p .tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/geckodriver" --channel conda-forge geckodriver
	@touch $@

.tools/redis.installed:
	@mkdir -p .tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/redis" --channel conda-forge redis-server
	@touch $@

.tools/postgres.installed:
	@mkdir -p .tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/postgres" --channel conda-forge postgresql
	@touch $@

# From the engine's own llama.cpp source, for the same device, with llama.cpp's own compiler flags.
.tools/llama-server.installed: | .venv/dev.installed
	$(BIN)/python bench/build_llama_server.py .tools/llama-server
	@touch $@

.tools/nginx.installed:
	@mkdir -p .tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/nginx" --channel conda-forge nginx
	@touch $@

.tools/vllm-router.installed:
	$(call environment,vllm-router,vllm-router==0.1.17)
	@touch $@

.tools/sglang-router.installed:
	$(call environment,sglang-router,sglang-router==0.3.2)
	@touch $@

.tools/litellm.installed:
	$(call environment,litellm,'litellm[proxy]==1.108.*')
	@touch $@

.tools/claude-code-router.installed:
	@mkdir -p .tools/claude-code-router
	npm install --silent --no-package-lock --prefix .tools/claude-code-router \
		@musistudio/claude-code-router@2.0.0
	@touch $@

# Only what the frontend imports: the full list has packages that need NVIDIA's own index.
.tools/dynamo.installed:
	$(call environment,dynamo,ai-dynamo-runtime==1.6.1 aiohttp msgspec packaging prometheus-client pyyaml pyzmq)
	.tools/dynamo/bin/pip install --quiet --no-deps ai-dynamo==1.6.1
	@touch $@

.tools/clients.installed:
	$(call environment,clients,anthropic==2.25.0 langchain-openai==1.8.11)
	@touch $@

.tools/aiperf.installed:
	$(call environment,aiperf,aiperf==0.13.0)
	@touch $@

.tools/node.installed: tests/interop/package.json
	@mkdir -p .tools/node
	cp $< .tools/node
	npm install --silent --no-package-lock --prefix .tools/node
	@touch $@

.tools/agents.installed: tests/interop/agent_clients/package.json
	@mkdir -p .tools/agents
	cp $< .tools/agents
	npm install --silent --no-package-lock --prefix .tools/agents
	@touch $@

.tools/agent-sdks.installed:
	$(call environment,agent-sdks,anthropic==2.25.0 openai==3.77.0 openai-agents==0.30.0 pydantic-ai-slim==2.85.0)
	@touch $@

.tools/converter.installed:
	@mkdir -p .tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/converter" --channel conda-forge \
		python=3.11 pytorch-cpu=2.13 transformers=5.17 sentencepiece=0.2
	@touch $@

.tools/smolvlm.installed: | .venv/dev.installed .tools/converter.installed
	$(BIN)/python bench/convert_smolvlm.py .tools/converter/bin/python .tools/smolvlm
	@touch $@

environment = $(PYTHON) -m venv .tools/$(1) && .tools/$(1)/bin/pip install --quiet --no-compile $(2)
