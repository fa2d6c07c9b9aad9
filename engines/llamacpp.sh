#!/usr/bin/env bash
# Install llama.cpp under $LOSSCHECK_ENGINES (.engines), convert SmolLM2-135M, and audit its server.
# With --install-only, stop before the tests. Run it with the project's environment on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

home=$(realpath -m "${LOSSCHECK_ENGINES:-.engines}")/llamacpp
model=HuggingFaceTB/SmolLM2-135M-Instruct

if [ ! -x "$home/env/bin/llama-server" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "engines/llamacpp.sh installs llama.cpp from conda-forge, and needs micromamba on PATH." >&2
    exit 2
  fi
  micromamba create --quiet --yes --prefix "$home/env" --override-channels \
    --channel conda-forge 'llama.cpp=9222=cpu*'
fi

convert() { python -m engines.convert_to_gguf "$model" "$@"; }
[ -f "$home/f32.gguf" ] || convert "$home/f32.gguf"
[ -f "$home/unpermuted.gguf" ] || convert "$home/unpermuted.gguf" --unpermuted
if [ ! -f "$home/q8.gguf" ]; then
  "$home/env/bin/llama-quantize" "$home/f32.gguf" "$home/q8.partial" Q8_0 >"$home/quantize.log" 2>&1 ||
    { cat "$home/quantize.log" >&2; exit 1; }
  mv "$home/q8.partial" "$home/q8.gguf"
fi

[ "${1:-}" = --install-only ] || python -m pytest engines/test_llamacpp.py
