"""Runs torch's real CUDA allocator where there is no GPU. It proves the allocator contract only."""

import functools
import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from graphtrace.runtime.native import build, target

SOURCE = Path(__file__).with_name("runtime.cpp")
PROBE = """
import torch
if torch.cuda.is_available():
    print(torch.cuda.mem_get_info()[1], torch.cuda.get_device_name())
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    bytes: int


@functools.cache
def gpu() -> Gpu | None:
    """Asked in another process, so that this one never initialises CUDA."""
    answer = subprocess.check_output([sys.executable, "-c", PROBE], text=True)
    size, _, name = answer.strip().partition(" ")
    return Gpu(name, int(size)) if name else None


@functools.cache
def environment() -> dict[str, str]:
    """What a process needs in its environment to use CUDA: nothing, where there is a GPU."""
    return {} if gpu() else _preloaded()


def limited(mebibytes: int) -> dict[str, str]:
    """The environment for that much of the GPU, or of the double if no GPU has it to spare."""
    if (found := gpu()) and (share := (mebibytes << 20) / found.bytes) < 0.75:
        return {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{share}"}
    return card(mebibytes)


def card(mebibytes: int) -> dict[str, str]:
    """The environment for a device of this size. It is the double, even where there is a GPU."""
    size = {"CUDA_DOUBLE_MIB": str(mebibytes), "CUDA_DOUBLE_DEVICES": "1"}
    return _preloaded() | size


def _preloaded() -> dict[str, str]:
    """torch opens NVML by its name, which leads to the same library."""
    folders = [str(library().parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    paths = {"LD_PRELOAD": str(library()), "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    return paths | {"TORCH_DISABLE_NATIVE_JIT": "1"}  # the double cannot compile Triton kernels


@functools.cache
def library() -> Path:
    current = target.current()
    digest = hashlib.sha256(SOURCE.read_bytes() + current.torch_version.encode()).hexdigest()[:16]
    library = target.cache_dir() / f"cuda-double-{digest}" / "libnvidia-ml.so.1"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        flags = [
            "-std=c++20",
            "-O2",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            "-Wl,-soname,libcuda.so.1",
        ]
        includes = [f"-isystem{folder}" for folder in current.cuda_include]
        subprocess.run(
            [build.compiler(), *flags, *includes, SOURCE, "-ldl", "-o", partial], check=True
        )
        partial.replace(library)
    return library
