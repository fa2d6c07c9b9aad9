#!/usr/bin/env bash
# Install Ollama, and check its server. See install.bash.
source "$(dirname "$0")/install.bash"

from_conda "$engines/ollama/env" 'ollama=0.24.0=cpu*'

[ "${1:-}" = --install-only ] || python -m pytest engines/test_ollama.py
