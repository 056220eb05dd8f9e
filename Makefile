# Any Python with pip will do: it only installs uv, which provides the Python that .python-version names.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: install reproduce test test-slow coverage lint bench timings lab references recipes readme

install: $(INSTALLED)

.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --upgrade --target .uv uv

# An environment of another Python cannot be updated in place. --seed adds pip, for installing extras.
.venv/pyvenv.cfg: .python-version | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --clear --seed .venv

$(INSTALLED): .venv/pyvenv.cfg requirements.txt pyproject.toml | $(filter .uv/%,$(UV))
	$(UV) pip install --quiet --python .venv --compile-bytecode --requirements requirements.txt --editable .
	touch $@

# make reproduce DATA=demo ARGS="small-cnn --seeds 0,1,2"
reproduce: $(INSTALLED)
	$(BIN)/pneumo reproduce $(ARGS) $(if $(DATA),--data "$(DATA)")

# For one test. It stays off Python's path, because TensorFlow would import it at every start.
.venv/jax/installed: tests/requirements-jax.txt | $(INSTALLED)
	$(UV) pip install --quiet --python .venv --no-deps --upgrade --target $(@D) --requirements $<
	touch $@

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED) .venv/jax/installed
	$(PYTEST) -m slow $(ARGS)

# Of the tests' own processes. Notebook kernels and other child processes are not measured.
coverage: $(INSTALLED) .venv/jax/installed
	$(PYTEST) --cov pneumo_keras --cov-report term-missing:skip-covered $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/run.py $(ARGS) $(if $(DATA),--data "$(DATA)")

timings: $(INSTALLED)
	$(BIN)/python benchmarks/commands.py $(ARGS) $(if $(DATA),--data "$(DATA)")

lab: $(INSTALLED)
	$(BIN)/jupyter lab notebooks

# Execute the notebooks again, to renew the outputs that nbval compares.
references: $(INSTALLED)
	$(BIN)/python tests/refresh_references.py $(ARGS)

# Pin each notebook's present definitions and defaults in its claims.toml. Raise recipe_version there by hand.
recipes: $(INSTALLED)
	$(BIN)/python tests/refresh_recipes.py $(ARGS)

# Copy the scoreboard's tables into the README.
readme: $(INSTALLED)
	$(BIN)/python tests/refresh_readme.py
