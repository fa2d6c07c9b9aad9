"""Compile the CPU kernels of an unpacked vLLM sdist: `python build.py SOURCE`.

vLLM's own CMake build clones oneDNN, and compiles three instruction sets and twelve head sizes.
This compiles AVX2 and one head size, and leaves the matrix products to torch. main.py has vLLM
choose AVX2 on every processor.
"""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

HEAD_SIZE = 64
# Slowest first, so that the processors finish together.
KERNELS = [
    "sgl-kernels/fla",
    "cpu_attn",
    "cpu_fused_moe",
    "mamba_cpu",
    "activation",
    "layernorm",
    "pos_encoding",
    "spec_decode_utils",
    "sampling_kernels",
    "utils",
    "cpu_isa",
]
# Operators whose sources are not compiled. vLLM does without them, or says which one it lacks.
LEFT_OUT = r"\w*(?:dnn|scaled_int8_quant|4bit_int_moe|mla_decode)\w*"

TORCH = Path(torch.__file__).parent
FLAGS = [
    *["-std=gnu++20", "-fPIC", "-fopenmp", "-mf16c", "-mavx2", "-w", "-DPy_LIMITED_API=3"],
    *["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-Icsrc/cpu", "-Icsrc"],
    f"-I{TORCH}/include",
    f"-I{TORCH}/include/torch/csrc/api/include",
    f"-I{sysconfig.get_path('include')}",
]


def write_attention_dispatch() -> None:
    spec = importlib.util.spec_from_file_location(
        "dispatch", "csrc/cpu/generate_cpu_attn_dispatch.py"
    )
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    generator.HEAD_DIMS_32, generator.HEAD_DIMS_16 = [HEAD_SIZE], []
    generator.main()


def write_bindings(path: Path) -> None:
    registration = re.compile(rf'ops\.(?:def|impl)\(\s*"{LEFT_OUT}.*?\);$', re.S | re.M)
    path.write_text(registration.sub("", Path("csrc/cpu/torch_bindings.cpp").read_text()))


def compiler(*arguments: str | Path) -> None:
    subprocess.run([os.environ.get("CXX", "g++"), *FLAGS, "-O2", *arguments], check=True)


def build(objects: Path) -> None:
    header, bindings = objects / "shared.h", objects / "bindings.cpp"
    write_attention_dispatch()
    write_bindings(bindings)
    header.write_text("#include <torch/all.h>\n")
    compiler("-x", "c++-header", header, "-o", f"{header}.gch")

    def compiled(source: Path) -> Path:
        output = objects / f"{source.stem}.o"
        # The bindings are slow to optimise, and do no arithmetic.
        level = ["-O0"] if source == bindings else []
        compiler(*level, "-include", header, "-c", source, "-o", output)
        return output

    sources = [bindings, *(Path(f"csrc/cpu/{name}.cpp") for name in KERNELS)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outputs = list(pool.map(compiled, sources))
    libraries = f"-L{TORCH}/lib", "-ltorch", "-ltorch_cpu", "-lc10"
    compiler("-shared", *outputs, *libraries, "-o", "vllm/_C_AVX2.abi3.so")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
