"""Builds a virtual environment with vLLM for an x86 CPU, from its makers' source release on PyPI.

Their wheel is for CUDA, and their CPU build downloads oneDNN. So only the kernels that a plain decoder needs are
compiled here, for AVX2. The one argument is the folder.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

VERSION = "0.27.1"
TO_BUILD = ("torch==2.13.0", "setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel", "numpy", "ninja")
TO_RUN = ("numba==0.65.0", "pandas")
KERNELS = ("cpu_attn", "utils", "spec_decode_utils", "activation", "layernorm", "pos_encoding", "torch_bindings")
HEAD_WIDTHS = [32, 64]  # Each takes a quarter of a minute to compile.
LEFT_OUT = re.compile("dnn|int8_quant|4bit_int_moe|gat(ed|ing)_delta|gdn|mla_decode|conv1d|selective_state|mamba")
BINDING = re.compile(r'ops\.(?:def|impl)\((?:"(?:[^"\\]|\\.)*"|[^";])*;')


def run(*words: object, cwd: Path | None = None, **variables: str) -> None:
    print("+", *words, flush=True)
    if status := subprocess.run(list(map(str, words)), cwd=cwd, env=os.environ | variables, check=False).returncode:
        sys.exit(status)


def install(python: Path, scratch: Path) -> Path:
    """Returns the unpacked source. The version's ending tells vLLM its platform."""
    pip = python, "-m", "pip"
    run(*pip, "install", *TO_BUILD)
    source = "--no-build-isolation", "--no-deps", "--no-binary", "vllm", f"vllm=={VERSION}"
    run(*pip, "download", "--dest", scratch, *source, VLLM_TARGET_DEVICE="empty", VLLM_VERSION_OVERRIDE=VERSION)
    archive, for_a_cpu = scratch / f"vllm-{VERSION}.tar.gz", {"VLLM_VERSION_OVERRIDE": f"{VERSION}+cpu"}
    run(*pip, "install", "--no-build-isolation", archive, *TO_RUN, VLLM_TARGET_DEVICE="empty", **for_a_cpu)
    run(*pip, "uninstall", "--yes", "triton")  # With it, vLLM looks for a GPU.
    run("tar", "-xf", archive, "-C", scratch)
    return scratch / f"vllm-{VERSION}"


def compile_kernels(python: Path, folder: Path) -> None:
    dispatch, bindings = folder / "generate_cpu_attn_dispatch.py", folder / "torch_bindings.cpp"
    dispatch.write_text(
        re.sub(
            r"(?m)^HEAD_DIMS_(32|16) = .*",
            lambda found: f"HEAD_DIMS_{found[1]} = {HEAD_WIDTHS if found[1] == '32' else []}",
            dispatch.read_text(),
        )
    )
    run(python, dispatch, cwd=folder)
    bindings.write_text(BINDING.sub(lambda found: "" if LEFT_OUT.search(found[0]) else found[0], bindings.read_text()))
    (folder / "all.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in KERNELS))

    asked = "import sysconfig; print(sysconfig.get_path('platlib'), sysconfig.get_path('include'), sep='\\n')"
    packages, headers = map(Path, subprocess.check_output([python, "-c", asked], text=True).splitlines())
    torch, library = packages / "torch", packages / "vllm" / "_C.abi3.so"
    includes = folder.parent, headers, torch / "include", torch / "include/torch/csrc/api/include"
    flags = "-std=gnu++20 -O1 -w -shared -fPIC -fopenmp -mavx2 -mf16c".split()
    flags += ["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"]
    linking = f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10", "-o", library
    run(os.environ.get("CXX", "g++"), *flags, *(f"-I{each}" for each in includes), folder / "all.cpp", *linking)
    run(python, "-c", "import sys, torch; torch.ops.load_library(sys.argv[1])", library)  # vLLM would only warn.
    for name in ("_C_AVX2", "_C_AVX512"):  # vLLM picks one of the three by the processor.
        shutil.copy(library, library.with_name(f"{name}.abi3.so"))


if __name__ == "__main__":
    environment = Path(sys.argv[1]).absolute()
    venv.create(environment, with_pip=True, symlinks=True)
    with tempfile.TemporaryDirectory() as temporary:
        interpreter = environment / "bin/python"
        compile_kernels(interpreter, install(interpreter, Path(temporary)) / "csrc/cpu")
