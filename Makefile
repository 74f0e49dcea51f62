PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Only what is imported gets compiled, and only once, which saves minutes.
INSTALL := $(BIN)/pip install --quiet --no-compile
TORCH := torch==2.13.0
CONSTRAINTS_newest := echo
CONSTRAINTS_oldest := sed -n '/^dependencies/,/^all =/p' pyproject.toml \
	| grep -oE '[[:alnum:]._-]+>=[0-9.]+' | sed 's/>=/==/'
# TRL needs newer versions than the lower bounds, and no quick test uses it.
EXCLUDED_oldest := trl
# The same holds for Ray Train, so Ray is installed without its extras.
OVERRIDES_oldest := ray
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick versions newest oldest fuzz lint docs bench run-bench

demo: $(VENV)/.base
	$(BIN)/shardpipes demo

test: $(VENV)/.dev $(VENV)/.torchtitan
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal --quick -q $(ARGS)

# The quick tests with the newest version of every dependency, and with every lower bound. Each
# gets a new environment of several GB.
versions: newest oldest

newest oldest:
	$(PYTHON) -m venv --clear $(VENV)-$@
	$(VENV)-$@/bin/pip install --quiet uv
	$(CONSTRAINTS_$@) > $(VENV)-$@/constraints.txt
	echo $(EXCLUDED_$@) > $(VENV)-$@/excluded.txt
	echo $(OVERRIDES_$@) > $(VENV)-$@/overrides.txt
	$(VENV)-$@/bin/uv pip install --quiet --python $(VENV)-$@/bin/python \
		--constraints $(VENV)-$@/constraints.txt --excludes $(VENV)-$@/excluded.txt \
		--overrides $(VENV)-$@/overrides.txt -e '.[dev]'
	$(VENV)-$@/bin/pytest -n 2 --dist worksteal --quick -q $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python tests/fuzz/fuzz_run.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

# In an environment of its own, as the peers pin what the tests need too.
bench:
	$(MAKE) run-bench VENV=$(VENV)-bench

run-bench: $(VENV)/.bench
	@# Without their dependencies: those are large, and conflict with a current `datasets`.
	$(INSTALL) --no-deps litdata==0.2.76 mosaicml-streaming==0.13.0 lhotse==1.33.0
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) $(TORCH) -e .
	touch $@

# uv is minutes faster than pip, but reads none of pip's settings. So pip chooses the build of
# torch, and takes over where uv can't reach an index.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/pip download --quiet --no-deps --dest $(VENV)/wheels $(TORCH)
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(VENV)/wheels/*.whl -e '.[dev]' \
		|| $(INSTALL) $(TORCH) -e '.[dev]'
	rm -r $(VENV)/wheels
	touch $@

# Its pins conflict with ours, so it gets a folder of its own, with just what its data loader and
# its checkpointer import. Only tests/integrations/test_torchtitan.py looks there.
$(VENV)/.torchtitan: Makefile | $(VENV)/.dev
	rm -rf $(VENV)/torchtitan
	$(INSTALL) --no-deps --target $(VENV)/torchtitan torchtitan==0.4.0 attn-gym==0.0.17 \
		spmd_types==0.3.1 torch_remat==0.2.2 grain==0.2.18 absl-py array-record cloudpickle etils \
		portpicker
	touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(INSTALL) $(TORCH) -e '.[bench]'
	touch $@
