# Each target sets up the virtual environment that it needs, under .venvs/.

PYTHON ?= python3
PORT ?= 8000
ARGS ?=

PEERS := torch==2.13.0 paddlepaddle==3.3.1 optax==0.2.9
RULES := prodigyopt==1.1.2 schedulefree==1.4.1
TRAINERS := accelerate==1.16.0 expecttest lightning==2.6.6 peft==0.22.0 torchdata==0.11.0 \
	transformers==5.27.1
CUDA := "cuda-toolkit==13.0.*" "nvidia-nvjitlink==13.0.*"
# The lower bounds of pyproject.toml.
OLDEST := numba==0.61.0 numpy==2.0.0 ml_dtypes==0.5.0
# The tests that depend most on the versions of Python, Numba and NumPy.
CORE := $(addprefix package/tests/,autograd backend nn ops optimizer static tensor)

packages.docs := -e ".[docs]"
packages.test := -e ".[docs,test]"
packages.oldest := -e ".[test]" $(OLDEST)
packages.newest := -e ".[test]"
packages.browser := -e ".[docs,test]" playwright axe-playwright-python
packages.peers := -e ".[mpi,test]" $(PEERS) $(RULES) mpich $(TRAINERS)
packages.bench := -e . $(PEERS) $(RULES) deepspeed==0.20.4 safetensors scipy \
	bitsandbytes==0.51.0 torchao==0.18.0
packages.ptx := -e ".[test]" "numba-cuda[cu13]>=0.30.4,<0.31" $(CUDA)
packages.gpu := -e ".[cuda,test]" $(filter torch%,$(PEERS))
packages.bench-gpu := -e ".[cuda]" $(filter-out paddle%,$(PEERS)) "jax[cuda13]"

# $(call in,NAME) puts an environment's programs first on the path of one command.
in = PATH="$(CURDIR)/.venvs/$(1)/bin:$$PATH"

.PHONY: help docs serve translations doctest lint test bench test-gpu bench-gpu test-ptx \
	test-peers test-browser test-oldest test-newest
.PRECIOUS: .venvs/%/ready

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

.venvs/%/ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(packages.$*)
	touch $@

docs: .venvs/docs/ready ## Build the English and Chinese site in docs/_build/html
	$(call in,docs) python -m docs.build

serve: docs ## Build the site and serve it on localhost
	$(call in,docs) python -m http.server $(PORT) --bind 127.0.0.1 --directory docs/_build/html

translations: .venvs/docs/ready ## Update the Chinese catalog and list what is left to translate
	$(call in,docs) python -m docs.translate $(or $(ARGS),update)

doctest: .venvs/test/ready ## Run the examples and formulas that need no peer, and check the translations
	$(call in,test) pytest doctests -m "not peer" $(ARGS)

lint: .venvs/test/ready ## Check style, types and import layers
	$(call in,test) ruff check
	$(call in,test) ruff format --check
	$(call in,test) mypy
	$(call in,test) lint-imports --no-logo

test: lint ## Lint, then run the tests and the doctests
	$(call in,test) pytest $(addprefix --ignore=package/tests/,gpu peers ptx)
	$(MAKE) --no-print-directory doctest

test-oldest: .venvs/oldest/ready ## Run the core tests on the oldest Numba and NumPy
	$(call in,oldest) pytest $(CORE) $(ARGS)

.venvs/newest/ready: PYTHON = python3.14
test-newest: .venvs/newest/ready ## Run the core tests on the newest Python and Numba
	$(call in,newest) pytest $(CORE) $(ARGS)

# JAX has a process of its own, since its threads make the forks of data loaders unsafe.
test-peers: .venvs/peers/ready ## Run the tests and examples that need PyTorch, Paddle, JAX or MPI
	$(call in,peers) pytest package/tests/peers --ignore=package/tests/peers/test_jax.py
	$(call in,peers) pytest package/tests/peers/test_jax.py
	$(call in,peers) pytest doctests/test_examples.py doctests/test_torch_classes.py doctests/test_paddle_classes.py -m peer

test-ptx: .venvs/ptx/ready ## Compile the CUDA kernels, which needs no card
	$(call in,ptx) pytest package/tests/ptx

test-gpu: .venvs/gpu/ready ## Run the GPU tests on a card
	$(call in,gpu) python package/tests/gpu_suite.py $(ARGS)

test-browser: .venvs/browser/ready ## Crawl both languages in the Chromium on the path
	$(call in,browser) pytest doctests/browser $(ARGS)

bench: .venvs/bench/ready ## Time Oarlock against its peers on the CPU
	cd package && $(call in,bench) python -m benchmarks $(ARGS)

bench-gpu: .venvs/bench-gpu/ready ## Time Oarlock on a card
	$(call in,bench-gpu) python package/benchmarks/gpu.py $(ARGS)
