#!/usr/bin/env bash
# Install a wheel or a git URL in a clean environment outside the checkout, and try it there.
set -euo pipefail
python=$1 source=$2
tests=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv "$scratch/venv"
"$scratch/venv/bin/python" -m pip install --quiet --upgrade pip
# Only torch is pinned, to spare a second download of several GB.
"$scratch/venv/bin/python" -m pip install --quiet --no-compile \
    "$(grep '^torch==' "$tests/../requirements-dev.txt")" "$source"
cp "$tests/check_install.py" "$scratch"
cd "$scratch"
env -u PYTHONPATH venv/bin/python check_install.py
# Only now, since everything before must work without them.
venv/bin/python -m pip install --quiet --no-compile \
    $(grep -E '^(accelerate|transformers)==' "$tests/../requirements-dev.txt")
env -u PYTHONPATH venv/bin/python check_install.py transformers
