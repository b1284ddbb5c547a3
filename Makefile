# `make demo`, `make test` and `make wheel` set up all that they need.
# `make test-<name>` runs one nox session.
PYTHON ?= python3
NOX := .venv/bin/nox

.PHONY: demo test wheel list-sessions
demo: $(NOX)
	$(NOX) --session demo

test: $(NOX)
	$(MAKE) --jobs=2 --keep-going tag-frameworks tag-others

wheel: $(NOX)
	$(NOX) --session build-wheel

tag-%: $(NOX)
	$(NOX) --tags $*

test-%: $(NOX)
	$(NOX) --session $*

list-sessions: $(NOX)
	@$(NOX) --list --json

# Outside the checkout, because pyenv fails inside it if it lacks the version in .python-version.
$(NOX): pyproject.toml
	@cd / && $(PYTHON) -m venv "$(CURDIR)/.venv"
	@.venv/bin/python -m pip install --quiet uv
	@.venv/bin/uv pip install --quiet --python .venv/bin/python --group bootstrap
	@touch $@
