#!/usr/bin/env bash
# Build vLLM's server for a CPU from its sdist, and check it. See install.bash.
source "$(dirname "$0")/install.bash"

home=$engines/vllm-server
release=0.32.0

for feature in avx2 f16c; do
  grep -qsw "$feature" /proc/cpuinfo || refuse "it needs Linux on an x86-64 processor with $feature."
done

from_pypi "$home/env" engines/requirements/vllm-server.txt
if ! cmp -s engines/vllm_cpu/build.py "$home/source/build.py"; then
  command -v "${CXX:-g++}" >/dev/null || refuse "it needs g++ 12 or later on PATH."
  rm -rf "$home/source"
  mkdir "$home/source"
  # pip reads an sdist's metadata. For the device "empty", that needs no compiler.
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$release \
    python -m pip --python "$home/env/bin/python" download --quiet --disable-pip-version-check \
    --no-deps --no-binary vllm --no-build-isolation --dest "$home" "vllm==$release"
  tar --extract --no-same-owner --strip-components 1 --directory "$home/source" \
    --file "$home/vllm-$release.tar.gz"
  sed -i "s/^Version: $release\$/&+cpu/" "$home"/source/{,vllm.egg-info/}PKG-INFO
  echo "Compiling vLLM's CPU kernels, which takes a few minutes."
  "$home/env/bin/python" engines/vllm_cpu/build.py "$home/source"
  cp engines/vllm_cpu/build.py "$home/source/"
fi
install -D --target-directory "$home/bin" engines/vllm_cpu/{vllm,main.py,repairs.py}

[ "${1:-}" = --install-only ] || python -m pytest engines/test_vllm_server.py
