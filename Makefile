PYTHON ?= python3
BIN := .venv/bin
# NeuralKG needs DGL, which has no wheels for a later Python.
NEURALKG_PYTHON ?= python3.11
NEURALKG_BIN := .venv-neuralkg/bin
DEMO := output/demo/$(shell date +%Y%m%d-%H%M%S)
FAMILY := config/demo/new_family.csv

.PHONY: install demo test test-neuralkg lint gpu-check

install: .venv/installed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-neuralkg/installed: setup.py
	PYENV_VERSION=3.11 $(NEURALKG_PYTHON) -m venv .venv-neuralkg
	$(NEURALKG_BIN)/pip install --quiet torch==2.13.0
	$(NEURALKG_BIN)/pip install --quiet --editable . pytest hypothesis
	touch $@

# The explained fact is one that training never saw. The new family lacks three facts, and has one
# wrong one.
demo: install
	$(BIN)/python main.py --load_config --config_path config/demo/NBFNet.yaml --output_dir $(DEMO)
	$(BIN)/neuralkg-sf predict $(DEMO) --head "Uma Ashby" --relation grandparent_of --keep_known --top_k 5
	$(BIN)/neuralkg-sf explain $(DEMO) --head "Uma Ashby" --relation grandparent_of --tail "Elsa Ashby" --top_k 3
	$(BIN)/neuralkg-sf complete $(DEMO) --add_facts $(FAMILY) --top_k 3
	$(BIN)/neuralkg-sf audit $(DEMO) --add_facts $(FAMILY) --triples $(FAMILY) --top_k 1

test: install
	$(BIN)/pytest -q

# The tests that `make test` skips without DGL. Here a missing DGL is an error.
test-neuralkg: .venv-neuralkg/installed
	$(NEURALKG_BIN)/python -c "from neuralkg_sf.bridge import SFRGCN"
	$(NEURALKG_BIN)/pytest -q tests/test_bridge.py tests/test_benchmark.py tests/test_docs.py -k "bridge or neuralkg"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Run it where torch finds a GPU.
gpu-check:
	$(PYTHON) scripts/check_gpu.py
