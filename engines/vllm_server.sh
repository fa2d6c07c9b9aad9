#!/usr/bin/env bash
# Build vLLM's server for a CPU from its sdist, under $LOSSCHECK_ENGINES (.engines), and audit it.
# With --install-only, stop before the tests. Run it with the project's environment on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

home=$(realpath -m "${LOSSCHECK_ENGINES:-.engines}")/vllm-server
release=0.32.0

refuse() { echo "engines/vllm_server.sh cannot build vLLM here: $1" >&2; exit 2; }
pip() { "$home/env/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

for feature in avx2 f16c; do
  grep -qsw "$feature" /proc/cpuinfo || refuse "it needs Linux on an x86-64 processor with $feature."
done

if ! cmp -s engines/vllm_cpu/requirements.txt "$home/env/requirements.txt"; then
  python -m venv "$home/env"
  pip install --no-compile --no-deps --requirement engines/vllm_cpu/requirements.txt
  cp engines/vllm_cpu/requirements.txt "$home/env/"
fi
if ! cmp -s engines/vllm_cpu/build.py "$home/source/build.py"; then
  command -v "${CXX:-g++}" >/dev/null || refuse "it needs g++ 12 or later on PATH."
  rm -rf "$home/source"
  mkdir "$home/source"
  # pip reads an sdist's metadata. For the device "empty", that needs no compiler.
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$release pip download --no-deps \
    --no-binary vllm --no-build-isolation --dest "$home" "vllm==$release"
  tar --extract --no-same-owner --strip-components 1 --directory "$home/source" \
    --file "$home/vllm-$release.tar.gz"
  sed -i "s/^Version: $release\$/&+cpu/" "$home"/source/{,vllm.egg-info/}PKG-INFO
  echo "Compiling vLLM's CPU kernels, which takes a few minutes."
  "$home/env/bin/python" engines/vllm_cpu/build.py "$home/source"
  cp engines/vllm_cpu/build.py "$home/source/"
fi
install -D --target-directory "$home/bin" engines/vllm_cpu/{vllm,main.py,repairs.py}

[ "${1:-}" = --install-only ] || python -m pytest engines/test_vllm_server.py
