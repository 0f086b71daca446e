PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test examples lint api figures gpu

demo: .venv/tutorials.installed
	$(BIN)/python tutorials/11_image_patches.py $(ARGS)

# Each of the two workers takes one core. The tests of threads ask for more themselves.
test: .venv/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

examples: .venv/test.installed
	$(BIN)/python -m pytest -n 2 -m examples tests/test_docs.py $(ARGS)

api: .venv/test.installed
	$(BIN)/python docs/make_api.py

figures: .venv/tutorials.installed
	$(BIN)/python docs/make_figure.py
	$(BIN)/python tutorials/11_image_patches.py --figure docs/patches.png

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# This uses the current environment, since only you know which CuPy suits your driver.
gpu:
	$(PYTHON) -m benchmarks.speed.gpu $(ARGS)

# One stamp for each extra of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
