PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
ON_PATH := PATH="$(abspath $(BIN)):$$PATH"

# reports/a-b.md is written by benchmarks/a_b.py. `make gpu-check` writes reports/gpu.md.
BENCHMARKS := $(subst -,_,$(filter-out gpu,$(basename $(notdir $(wildcard reports/*.md)))))
# The scripts in engines/, slowest first.
ENGINES := vllm_server llamacpp vllm transformers_releases ollama frameworks mlx_lm transformers_serve

.PHONY: setup demo lint test test-engines bench gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/losscheck diagnose --model HuggingFaceTB/SmolLM2-135M-Instruct --chat \
		--dtype bfloat16 --batch-sizes 8 --max-new-tokens 16

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest tests/ -n auto
	$(BIN)/pytest suites/ -n auto

# An engine keeps about one core busy, so two run at a time.
test-engines: $(READY)
	$(MAKE) --jobs 2 --keep-going --output-sync=target $(addprefix test-engine-,$(ENGINES))

test-engine-%: $(READY)
	$(ON_PATH) OMP_NUM_THREADS=1 bash engines/$*.sh

bench: $(addprefix bench-,$(BENCHMARKS))

bench-%: $(READY)
	$(ON_PATH) $(BIN)/python -m benchmarks.$*

bench-llamacpp: install-llamacpp
bench-false_fails: install-vllm_server
bench-server_speed bench-probe_engines: install-llamacpp install-vllm_server
bench-exact_transformers: install-transformers_releases

install-%: $(READY)
	$(ON_PATH) bash engines/$*.sh --install-only

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check
