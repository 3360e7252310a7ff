#!/usr/bin/env bash
# Installs a CPU build of MinkowskiEngine for the given Python. Compiling takes minutes, so the
# wheel is kept outside the checkout, keyed by the Python and torch that it was built against.
set -euo pipefail

python=${1:?usage: install-minkowski.sh PYTHON}
# MinkowskiEngine's setup.py calls whichever pip and ninja are on PATH.
PATH="$(cd "$(dirname "$python")" && pwd):$PATH"

if ! echo '#include <cblas.h>' | c++ -E -x c++ - >/dev/null 2>&1; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        apt-get install -y -qq g++ libopenblas-dev
    else
        echo "MinkowskiEngine needs a C++ compiler and OpenBLAS." >&2
        echo "On Debian or Ubuntu: sudo apt-get install g++ libopenblas-dev" >&2
        exit 1
    fi
fi

key=$("$python" -c 'import sys, torch; print(f"{sys.implementation.cache_tag}-torch-{torch.__version__}")')
cache="${XDG_CACHE_HOME:-$HOME/.cache}/dpengine/minkowski/$key"

if ! compgen -G "$cache/*.whl" >/dev/null; then
    echo "Compiling MinkowskiEngine into $cache (about seven minutes on two cores)"
    # Newer setuptools break its BLAS detection.
    "$python" -m pip install -q ninja wheel setuptools==78.1.1
    MAX_JOBS=${MAX_JOBS:-2} "$python" -m pip wheel -q --no-deps --no-build-isolation --no-cache-dir \
        --wheel-dir "$cache" MinkowskiEngine==0.5.4
fi
"$python" -m pip install -q --no-deps "$cache"/*.whl
