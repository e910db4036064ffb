# PYTHON names an interpreter. Without it, make finds or downloads the version in .python-version.
PYTHON ?=
BIN := .venv/bin
INSTALLED := .venv/.installed

# These reach the command through the environment, so neither make nor the shell reads them as code.
PASSED := VIDEOS ANNOTATIONS STORE RECIPE ENCODERS WEIGHTS FRAME_RATE CLUSTER DEVICE IDS REPLACE SERVE_PORT
$(foreach name,$(PASSED),$(eval override $(name) := $$(value $(name))))
export $(PASSED)

.PHONY: features serve install test test-slurm lint bench

install: $(INSTALLED)

# The --no-binary packages are pure Python and publish no wheel. Nothing is compiled.
$(INSTALLED): pyproject.toml constraints.txt .python-version
	@sh create-venv.sh $(PYTHON)
	$(BIN)/python -m pip install --constraint constraints.txt \
		--only-binary :all: --no-binary fvcore,iopath,pytorchvideo --editable '.[dev]'
	@touch $@

features: $(INSTALLED)
	@case "$$REPLACE" in 1|true|yes) ;; ''|0|false|no) REPLACE= ;; \
		*) printf 'Cannot use REPLACE=%s: expected 1 or 0.\n' "$$REPLACE" >&2; exit 2 ;; esac; \
	exec $(BIN)/vidground flow --parent $$PPID \
		$${STORE:+--store "$$STORE"} $${ANNOTATIONS:+--annotations "$$ANNOTATIONS"} \
		$${RECIPE:+--recipe "$$RECIPE"} $${ENCODERS:+--encoder "$$ENCODERS"} \
		$${WEIGHTS:+--weights "$$WEIGHTS"} $${FRAME_RATE:+--frame-rate "$$FRAME_RATE"} \
		$${CLUSTER:+--cluster "$$CLUSTER"} $${DEVICE:+--device "$$DEVICE"} \
		$${IDS:+--ids "$$IDS"} $${REPLACE:+--replace} \
		-- $${VIDEOS:+"$$VIDEOS"}

serve: $(INSTALLED)
	@exec $(BIN)/vidground serve --parent $$PPID $${SERVE_PORT:+--port "$$SERVE_PORT"}

# By default, xdist runs the files with the fewest tests last, and those are the slowest.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder

# Starts its own SLURM on loopback, so it needs root and Debian's slurm-wlm.
test-slurm: $(INSTALLED)
	$(BIN)/pytest -q tests/flows/on_slurm.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(if $(PEER),--peer "$(PEER)") $${ANNOTATIONS:+--annotations "$$ANNOTATIONS"} $(ONLY)
