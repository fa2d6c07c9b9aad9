#!/usr/bin/env bash
# Install llama.cpp, convert SmolLM2-135M, and check its server. See install.bash.
source "$(dirname "$0")/install.bash"

home=$engines/llamacpp
model=HuggingFaceTB/SmolLM2-135M-Instruct

from_conda "$home/env" 'llama.cpp=9222=cpu*'

convert() { python -m engines.convert_to_gguf "$model" "$@"; }
[ -f "$home/f32.gguf" ] || convert "$home/f32.gguf"
[ -f "$home/unpermuted.gguf" ] || convert "$home/unpermuted.gguf" --unpermuted
if [ ! -f "$home/q8.gguf" ]; then
  "$home/env/bin/llama-quantize" "$home/f32.gguf" "$home/q8.partial" Q8_0 >"$home/quantize.log" 2>&1 ||
    { cat "$home/quantize.log" >&2; exit 1; }
  mv "$home/q8.partial" "$home/q8.gguf"
fi

[ "${1:-}" = --install-only ] || python -m pytest engines/test_llamacpp.py
