PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install demo test test-slow lint peers

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-deps mistral-common  # only for its vocabularies
	touch $@

demo: $(READY)
	$(BIN)/rollout generate configs/demo.yaml --output $(RUN)
	$(BIN)/rollout export $(RUN) --format rl --output $(RUN).jsonl

test: $(READY)
	$(BIN)/python -m pytest

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For the benchmarks. xgrammar's other requirement, Triton, is only for GPUs.
peers: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-deps xgrammar apache-tvm-ffi llguidance
