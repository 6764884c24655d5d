#!/usr/bin/env bash
# Checks and measures a GPU, offline: bench/gpu.sh [DIR [STEP...]]. See docs/gpu.md, or --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$root:$root/python${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
exec "${PYTHON:-python3}" -m bench.gpu "$@"
