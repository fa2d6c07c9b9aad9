#!/usr/bin/env bash
# Install mlx-lm for a CPU, and check its server. See install.bash.
source "$(dirname "$0")/install.bash"

from_pypi "$engines/mlx-lm/env" engines/requirements/mlx-lm.txt

[ "${1:-}" = --install-only ] || python -m pytest engines/test_mlx_lm.py
