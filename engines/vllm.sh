#!/usr/bin/env bash
# Install vLLM and check its own kernels: on a GPU if there is one, otherwise under Triton's
# interpreter. See install.bash.
# With --run RELEASE ARGS..., run `python ARGS...` beside that release in place of the tests.
source "$(dirname "$0")/install.bash"

home=$engines/vllm
releases=(0.35.0 0.33.0) # the second is the last with the legacy kernel

# vLLM goes in without its dependencies, most of which serve a GPU server. These are the ones that
# its imports reach.
if [ ! -f "$home/ready" ]; then
  python -m venv "$home"
  borrow_packages "$home"
  "$home/bin/python" -m pip install --quiet --no-compile aiohttp==3.14.5 blake3==1.0.12 \
    cachetools==8.0.5 cbor2==6.3.0 cloudpickle==3.1.3 fastapi==0.168.4 msgspec==0.23.0 \
    openai==3.76.1 orjson==3.13.0 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7 \
    prometheus_client==0.27.0 psutil==7.2.2 py-cpuinfo==9.0.0 pybase64==1.5.3 pyzmq==27.3.0 \
    requests==2.34.2 uvloop==0.24.0
  "$home/bin/python" -m pip install --quiet --no-compile --no-deps \
    apache-tvm-ffi==0.1.11 llguidance==1.7.6 xgrammar==0.2.9
  if ! python -c 'import torch, sys; sys.exit(not torch.cuda.is_available())'; then
    # A GPU build of torch brings the Triton that it needs.
    "$home/bin/python" -m pip install --quiet --no-compile --no-deps triton==3.9.0
  fi
  touch "$home/ready"
fi
for release in "${releases[@]}"; do
  if [ ! -d "$home-$release" ]; then
    "$home/bin/python" -m pip install --quiet --no-compile --no-deps --upgrade \
      --target "$home-partial" "vllm==$release"
    mv "$home-partial" "$home-$release"
  fi
done

export VLLM_NO_USAGE_STATS=1 VLLM_LOGGING_LEVEL=ERROR
if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
fi
beside() { PYTHONPATH="$home-$1" "$home/bin/python" "${@:2}"; }

if [ "${1:-}" = --run ]; then
  beside "${@:2}"
elif [ "${1:-}" != --install-only ]; then
  beside 0.35.0 -m pytest engines/test_vllm.py engines/test_vllm_schema.py
  beside 0.33.0 -m pytest engines/test_vllm.py -k legacy
fi
