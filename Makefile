PYTHON ?= python3
VENV := .venv
XLA := .venv-xla
COLAB := .venv-colab
OLDEST := .venv-oldest
NEWEST := .venv-newest
BIN := $(VENV)/bin
FOR_KERNEL_TESTS := datasets ipykernel matplotlib pandas pydantic scikit-learn tqdm

apt = (apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(1))

# With this Python and this torch. conda-forge's CPU build is a fifth of the size of PyPI's.
environment = rm -rf $(@D) && \
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" -c conda-forge python=$(1) pip 'pytorch=$(2).*=cpu_generic*'; \
	else \
		python$(1) -m venv $(@D) && $(@D)/bin/python -m pip install --quiet 'torch==$(2).*'; \
	fi

.PHONY: demo test test-quick test-xla test-browser test-colab test-oldest test-newest test-cluster lint bench

demo: $(VENV)/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter nbconvert --execute notebooks/quickstart.ipynb \
		--to markdown --stdout --no-input --log-level WARN --ExecutePreprocessor.timeout=300

test: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not xla and not browser and not cluster"

test-quick: $(VENV)/ready
	$(BIN)/python -m pytest -m quick tests/test_differential.py tests/test_merge.py tests/test_structure.py

test-xla: $(VENV)/ready $(XLA)/ready
	KERNEL_PYTHON="$(CURDIR)/$(XLA)/bin/python" $(BIN)/python -m pytest -n 2 -m xla

test-browser: $(VENV)/ready
	command -v chromium >/dev/null || $(call apt,chromium)
	$(BIN)/python -m pytest -n 2 -m browser

test-colab: $(VENV)/ready $(COLAB)/ready
	command -v chromium >/dev/null || $(call apt,chromium)
	KERNEL_PYTHON="$(CURDIR)/$(COLAB)/bin/python" LAB_PYTHON="$(CURDIR)/$(COLAB)/bin/python" \
		$(BIN)/python -m pytest -n 2 -k "not spawn and not Dark" \
		tests/test_launch.py tests/test_output.py tests/test_failures.py tests/test_kept.py tests/test_browser.py

test-oldest test-newest: test-%: $(VENV)/ready .venv-%/ready
	KERNEL_PYTHON="$(CURDIR)/.venv-$*/bin/python" $(BIN)/python -m pytest -n 2 -k "not spawn" \
		$(addprefix tests/test_,launch.py shipping.py like_a_cell.py training.py kept.py folds.py failures.py) \
		$(addprefix tests/test_,changes.py resume.py differential.py divided.py)

# It needs root, for the network namespaces.
test-cluster: $(VENV)/ready
	(command -v sshd && command -v ssh && command -v slurmd && command -v slurmctld && command -v ip) >/dev/null \
		|| $(call apt,openssh-server openssh-client slurmd slurmctld slurm-client munge iproute2)
	$(BIN)/python -m pytest -m cluster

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

$(XLA)/ready: pyproject.toml
	$(call environment,3.12,2.9)
	$(XLA)/bin/python -m pip install --quiet torch_xla==2.9.0 ipykernel scikit-learn -e .
	touch $@

$(OLDEST)/ready: pyproject.toml
	$(call environment,3.10,2.8)
	$(OLDEST)/bin/python -m pip install --quiet $(FOR_KERNEL_TESTS) -e .
	touch $@

$(NEWEST)/ready: pyproject.toml
	$(call environment,3.14,2.10)
	$(NEWEST)/bin/python -m pip install --quiet $(FOR_KERNEL_TESTS) -e .
	touch $@

# nblaunch goes in as a user's would: from a wheel, beside packages that it must leave as they are.
$(COLAB)/ready: pyproject.toml requirements-colab.txt $(shell find nblaunch -name '*.py' -o -name '*.css')
	$(PYTHON) -m venv $(COLAB)
	$(COLAB)/bin/python -m pip install --quiet -r requirements-colab.txt
	$(COLAB)/bin/python -m pip install --quiet --constraint requirements-colab.txt .
	touch $@
