#!/usr/bin/env bash
# Install what `transformers serve` needs beside the project's transformers, and audit it.
# See install.bash.
source "$(dirname "$0")/install.bash"

from_pypi "$engines/transformers-serve/env" engines/requirements/transformers-serve.txt
borrow_packages "$engines/transformers-serve/env"

[ "${1:-}" = --install-only ] || python -m pytest engines/test_transformers_serve.py
