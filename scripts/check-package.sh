#!/usr/bin/env bash
# Build the last commit's wheel and source archive. Then install it, as a wheel and from a git URL,
# in a new environment outside the checkout, and train there.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE  # setuptools warns of it
python=$(realpath -s "$1")
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$checkout" source
"$python" -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
# The lines that list files are left out, because a file's name may have that word.
if grep -Ev '^(copying|adding) ' build.log | grep -i warning; then
    exit 1
fi
"$python" -m zipfile -l dist/*.whl | grep dpengine/py.typed > /dev/null
tar -tzf dist/*.tar.gz | grep dpengine/py.typed > /dev/null

"$python" -m venv environment
bin=$work/environment/bin
for package in dist/*.whl "git+file://$work/source"; do
    "$bin/pip" install -q -c source/constraints.txt "$package"
    "$bin/dpengine" kitti synthesize --out scans --scans 1
    "$bin/dpengine" kitti train --data scans --run-dir run --devices cpu,cpu --steps 2
    test -f run/checkpoints/last.pt
    "$bin/pip" uninstall -q -y dpengine
    rm -r run scans
done
echo "The package builds, installs and trains."
