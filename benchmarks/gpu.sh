#!/usr/bin/env bash
# Run every GPU check, and print pass or FAIL for each:
#   benchmarks/gpu.sh [--data-dir DIR] [--out DIR]
# Paths are relative to the repository root. If the active Python lacks the project or its test tools, they are
# installed into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

is_installed() {
  "$1" -c 'from importlib.metadata import version; version("mlp-cnn-bench"); version("hypothesis")' 2>/dev/null
}

python=python3
if ! is_installed $python; then
  python=.venv/bin/python
  is_installed $python || { python3 -m venv .venv && .venv/bin/pip install -q -e '.[dev]'; }
fi
exec $python benchmarks/gpu_checks.py "$@"
