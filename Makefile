PYTHON ?= python3
VENV := .venv
XLA := .venv-xla
BIN := $(VENV)/bin

.PHONY: demo test test-xla lint bench

demo: $(VENV)/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter nbconvert --execute notebooks/quickstart.ipynb \
		--to markdown --stdout --no-input --log-level WARN --ExecutePreprocessor.timeout=300

test: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not xla and not browser"

test-xla: $(VENV)/ready $(XLA)/ready
	KERNEL_PYTHON="$(CURDIR)/$(XLA)/bin/python" $(BIN)/python -m pytest -m xla

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/ready
	$(BIN)/python -m benchmarks $(ROWS)

$(VENV)/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

# torch_xla needs the torch of its own version. conda-forge's CPU build of that is a fifth of the size of PyPI's.
$(XLA)/ready: pyproject.toml
	rm -rf $(XLA)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$(XLA)" -c conda-forge python=3.12 pip 'pytorch=2.9.*=cpu_generic*'; \
	else \
		$(PYTHON) -m venv $(XLA) && $(XLA)/bin/python -m pip install --quiet torch==2.9.0; \
	fi
	$(XLA)/bin/python -m pip install --quiet torch_xla==2.9.0 ipykernel -e .
	touch $@
