#!/usr/bin/env bash
# Install JAX and MLX for a CPU, and check the examples that use them. See install.bash.
source "$(dirname "$0")/install.bash"

from_pypi "$engines/frameworks/env" engines/requirements/frameworks.txt
borrow_packages "$engines/frameworks/env"

[ "${1:-}" = --install-only ] || "$engines/frameworks/env/bin/python" -m pytest engines/test_frameworks.py
