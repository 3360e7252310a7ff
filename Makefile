PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CUDA := .venv-cuda
FREE := .venv-free-threaded
NEED_SAFETENSORS := --ignore tests/test_examples.py --ignore tests/test_docs_commands.py -k "not language_model and not model_output and not safetensors"
SYNTHETIC := runs/synthetic-scans

# make demo [DATA=DIR] [DEVICES=0,1] [STEPS=N]
STEPS ?= 450

# Two files at a time. Idle OpenMP threads would spin on the other's core. Many tests start a
# new Python, which would compile the package again if it could not keep the bytecode.
pytest = OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(1)/python -m pytest \
	-m "not minkowski and not pretend and not triton" -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-cuda minkowski test-minkowski test-free-threaded test-torch-versions
.PHONY: test-processes test-triton test-package lint docs bench bench-free-threaded gpu-check

demo: $(INSTALLED)
	$(if $(DATA),,$(BIN)/dpengine kitti synthesize --out $(SYNTHETIC))
	$(BIN)/dpengine kitti train --data "$(or $(DATA),$(SYNTHETIC))" --devices $(or $(DEVICES),cpu,cpu) \
		--steps $(STEPS) --run-dir runs/demo-$$(date +%Y-%m-%d_%H-%M-%S)
	@echo "(TensorBoard is installed as $(BIN)/tensorboard)"

test: $(INSTALLED)
	$(call pytest,$(BIN)) --ignore tests/distributed

# Each of these starts several processes, which would hold the other tests up.
test-processes: $(INSTALLED)
	$(call pytest,$(BIN)) tests/distributed

# torch's CUDA build, on four pretend GPUs: first with peer access, then without.
rehearse = OMP_WAIT_POLICY=PASSIVE tests/rehearsal/run --gpus 4 $(1) -- $(CUDA)/bin/python -m pytest -n 2

test-cuda: $(CUDA)/.installed
	$(call rehearse) -m "(gpu or pretend) and not minkowski" \
		--gpus 0,1,2,3 --gpus 2,1 --gpus 3,0,3 --gpus 0,cpu,1
	$(call rehearse,--no-peers) -m "gpu and not minkowski" -k gpus-

# The Triton kernels without a GPU. A process can either interpret them or compile them.
test-triton: $(CUDA)/.installed
	TRITON_INTERPRET=1 $(CUDA)/bin/python -m pytest -n 2 -m triton tests/sparse/test_fused.py
	$(CUDA)/bin/python -m pytest -n 2 -m triton tests/sparse/test_fused_compilation.py

$(CUDA)/.installed: setup.cfg
	test -x $(CUDA)/bin/python || $(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install -q torch==2.14.1 torchvision==0.29.1 -e ".[dev]"
	touch $@

minkowski: $(INSTALLED)
	scripts/install-minkowski.sh $(BIN)/python

test-minkowski: minkowski
	$(BIN)/python -m pytest -m minkowski --require-minkowski

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in build/site. A broken link or anchor is an error.
docs: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "To read it with search: $(BIN)/python -m http.server --bind 127.0.0.1 -d build/site"

# make bench [DATA=DIR] [DEVICES=0,1,2,3] [ONLY="scaling overhead"]
BENCH = -m benchmarks $(if $(DATA),--data "$(DATA)") $(if $(DEVICES),--devices $(DEVICES))

bench: $(INSTALLED)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python $(BENCH) $(if $(ONLY),--only $(ONLY))

# Without PYTHON_GIL=0, importing Triton would turn the lock back on.
test-free-threaded: $(FREE)/.installed
	PYTHON_GIL=0 PYTEST_ADDOPTS='$(NEED_SAFETENSORS)' $(call pytest,$(FREE)/bin)

bench-free-threaded: $(FREE)/.installed
	PYTHON_GIL=0 $(FREE)/bin/python $(BENCH) --only $(or $(ONLY),launch-bound)

$(FREE)/.installed: setup.cfg constraints.txt
	scripts/free-threaded-env.sh $(FREE)
	$(FREE)/bin/python -m pip install -q -c constraints.txt -e ".[test]"
	# Its reader can do without grpcio, which has no wheels for this Python.
	$(FREE)/bin/python -m pip install -q --no-deps tensorboard absl-py markdown werkzeug
	touch $@

# The oldest torch that is supported, and the newest that is known. Each takes several GB.
test-torch-versions: test-torch-2.11.0 test-torch-2.14.1

test-torch-%: .venv-torch-%/.installed
	$(call pytest,.venv-torch-$*/bin)

.PRECIOUS: .venv-torch-%/.installed
.venv-torch-%/.installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q torch==$* -e ".[dev]"
	touch $@

test-package: $(INSTALLED)
	scripts/check-package.sh $(BIN)/python

# Installs nothing: it uses the machine's own Python and torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(DATA),--data "$(DATA)")

$(INSTALLED): setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"dpengine needs Python 3.11 or newer. Name one: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
