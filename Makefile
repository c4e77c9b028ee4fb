# `make test` is `python3 run.py test`, and so on.
PYTHON ?= python3

.PHONY: demo test lint bench

demo test lint bench:
	$(PYTHON) run.py $@ $(ARGS)
