PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test gpu install

demo: install
	deepspeed run_clm.py --deepspeed ds_configs/zero2.json

test: install
	ruff check .
	ruff format --check .
	mypy
	pytest --numprocesses 2 --dist loadfile

gpu: install
	python -m benchmarks.gpu

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt requirements-dev.txt
	@$(PYTHON) scripts/install.py
	@touch $@
