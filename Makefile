PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/moniqua/v1/*.proto)
STUBS ?= daemon

.PHONY: demo test lint bench paper reference stubs

demo: .venv/ready
	$(BIN)/moniqua demo

test: .venv/ready
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist worksteal

lint: .venv/lint-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root, and the system packages that docs/benchmarks.md names.
bench: .venv/ready
	$(BIN)/python -m benchmarks.race run
	$(BIN)/python -m benchmarks.race report

# Needs Fashion-MNIST; see docs/paper.md.
paper: .venv/ready
	$(BIN)/python -m benchmarks.paper

reference: .venv/ready
	$(BIN)/python -m tests.docs.reference

stubs: .venv-stubs/ready
	PATH=".venv-stubs/bin:$$PATH" python -m grpc_tools.protoc -Iproto --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) $(PROTOS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/lint-ready: .venv/ready
	$(BIN)/pip install --quiet --editable '.[lint]'
	touch $@

# The oldest supported toolchain: its stubs load in every later protobuf, but not the other way round.
.venv-stubs/ready:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install --quiet grpcio-tools==1.74.0 mypy-protobuf==5.1.0
	touch $@
