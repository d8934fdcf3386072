PYTHON ?= python3
VENV ?= .venv
JOBS ?= 3
BIN := $(VENV)/bin

.PHONY: run train test lint

# make run ARGS="method=fedavg noise.rate=0.4"
run: $(VENV)/.installed
	$(BIN)/fedltf run $(ARGS)

# make train ARGS=path/to/images
train: $(VENV)/.installed
	$(BIN)/fedltf train $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "FedLTF needs Python 3.11 or later. Name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e '.[pretrained,dicom,parquet]'
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e '.[dev,pretrained,dicom,heic,parquet,onnx,tensorboard]'
	@touch $@ $(VENV)/.installed
