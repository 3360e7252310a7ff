#!/usr/bin/env bash
# Make an environment with free-threaded Python 3.14 in the given folder.
set -euo pipefail
folder=$1

if [ -x "$folder/bin/python" ]; then
    exit
elif command -v python3.14t > /dev/null; then
    python3.14t -m venv "$folder"
elif conda=$(command -v micromamba || command -v conda); then
    "$conda" create -y -q -p "$PWD/$folder" -c conda-forge python-freethreading=3.14 pip
else
    echo "This needs python3.14t on the PATH, or micromamba or conda to fetch it with." >&2
    exit 1
fi
