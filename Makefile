# `make demo` and `make test` need only Rust and the usual build tools; `muster` finds or unpacks a nats-server.

CARGO ?= cargo
TOOLS := target/tools
SEED ?= 1
FUZZ_SECONDS ?= 600

.PHONY: demo test test-models chaos chaos-short fuzz lint

demo: ## Three agents answer a question from this project's own docs
	$(CARGO) build --locked --bins
	$(CARGO) run --locked --quiet --bin muster -- demo --docs docs

# Most tests wait on other processes, so more of them than there are cores can run at once.
test: ## Every test that needs no more than a nats-server
	$(CARGO) test --locked -- --test-threads=6

# The first run downloads Ollama and a model of 270 MB; see tools/local-model.
test-models: $(TOOLS)/ready ## Agents and teams against a real model server and a real MCP server
	MCP_PYTHON=$(abspath $(TOOLS))/bin/python $(CARGO) test --locked --test live

chaos: $(TOOLS)/ready ## 10,000 runs through 120 faults, then overload; see docs/reliability.md
	$(CARGO) build --locked --release --bin muster --bin muster-leader --example test-agent
	$(TOOLS)/bin/python -m tests.chaos target/release --seed $(SEED)

chaos-short: $(TOOLS)/ready ## The checker's own tests, and each fault of a single broker once
	$(CARGO) build --locked --bin muster --bin muster-leader --example test-agent
	$(TOOLS)/bin/python -m unittest tests.chaos.test_check
	$(TOOLS)/bin/python -m tests.chaos target/debug --seed $(SEED) --only node --runs 300 --faults 16

fuzz: ## The frame decoder, the model stream parser and the worker protocol, side by side
	FUZZ_SEED=$(SEED) FUZZ_SECONDS=$(FUZZ_SECONDS) $(CARGO) test --locked --lib fuzz_ -- --test-threads=3 --nocapture

lint: $(TOOLS)/ready ## rustfmt, clippy, ruff and mypy
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) clippy --locked --test live -- -D warnings
	$(CARGO) clippy --locked --lib --no-default-features -- -D warnings
	$(TOOLS)/bin/ruff check .
	$(TOOLS)/bin/ruff format --check .
	$(TOOLS)/bin/mypy

$(TOOLS)/ready: tools/requirements.txt
	python3 -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet --requirement $<
	touch $@
