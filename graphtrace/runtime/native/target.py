"""The Python and torch that the extension must match, and where its build is cached."""

import hashlib
import os
import platform
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from graphtrace.errors import BuildError

PYTHONS = ((3, 11), (3, 15))
TORCHES = ((2, 11), (2, 16))
NEEDED_HEADERS = ("torch/csrc/autograd/generated/Functions.h", "pybind11/pybind11.h")


@dataclass(frozen=True)
class Target:
    torch_dir: Path
    torch_version: str
    cxx11_abi: bool
    cuda_include: tuple[Path, ...]
    key: str

    def torch_include(self) -> Path:
        """conda keeps torch's headers, and pybind11's, under its environment's prefix."""
        folders = [self.torch_dir / "include", Path(sys.prefix, "include")]
        folders.append(Path(sys.base_prefix, "include"))  # under a venv on top of it
        for folder in folders:
            if all((folder / each).exists() for each in NEEDED_HEADERS):
                return folder
        raise BuildError(
            f"torch's C++ headers, with pybind11's, are in neither {folders[0]} nor {folders[1]}: "
            "reinstall torch, or with conda, install pybind11"
        )

    def cached_library(self) -> Path:
        """A build with the CUDA hooks serves even where their headers are gone."""
        full = cache_dir() / self.key / "extension.so"
        if self.cuda_include or full.exists():
            return full
        return cache_dir() / f"{self.key}-nocuda" / full.name


def cache_dir() -> Path:
    if chosen := os.environ.get("GRAPHTRACE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphtrace"


def source_dir() -> Path:
    """The folder of CMakeLists.txt: inside an installed package, or at the top of a checkout."""
    here = Path(__file__).parent
    return here / "source" if (here / "source").is_dir() else here.parents[2]


def current() -> Target:
    if sys.platform != "linux" or sys.implementation.name != "cpython":
        raise BuildError("graphtrace traces only CPython on Linux; it reads files anywhere")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BuildError("graphtrace needs the GIL: use a Python that is not free-threaded")
    _require("Python", platform.python_version(), PYTHONS)
    try:
        import torch
    except ImportError as error:
        raise BuildError(f"graphtrace cannot import torch ({error}): install it first") from error
    version = str(torch.__version__)
    _require("torch", version, TORCHES)

    # Patch releases of CPython may move the private fields that the extension reads.
    parts = [version, torch.version.git_version, platform.python_version(), *platform.libc_ver()]
    parts += [sysconfig.get_config_var("SOABI"), os.environ.get("GRAPHTRACE_CXXFLAGS", "")]
    digest = hashlib.sha256(repr(parts).encode())
    root = source_dir()
    for file in [root / "CMakeLists.txt", *sorted((root / "csrc").rglob("*"))]:
        if file.suffix in (".txt", ".h", ".cpp", ".py"):
            digest.update(file.read_bytes())

    torch_dir = Path(torch.__file__).parent
    return Target(
        torch_dir,
        version,
        torch._C._GLIBCXX_USE_CXX11_ABI,
        _cuda_include(torch_dir.parent) if torch.version.cuda else (),
        f"torch{version}-{sys.implementation.cache_tag}-{digest.hexdigest()[:16]}",
    )


def _require(name: str, version: str, supported: tuple[tuple[int, int], ...]) -> None:
    oldest, newest = supported
    if not oldest <= tuple(map(int, version.split(".")[:2])) <= newest:
        span = " to ".join(f"{major}.{minor}" for major, minor in supported)
        raise BuildError(f"graphtrace supports {name} {span}, not {version}: install one of those")


def _cuda_include(site_packages: Path) -> tuple[Path, ...]:
    """The runtime's headers come with torch's wheels, and their crt/ part with Triton's."""
    folders = [
        *sorted(site_packages.glob("nvidia/cu*/include")),
        site_packages / "triton/backends/nvidia/include",
        *sorted(Path(sys.base_prefix).glob("targets/*/include")),  # conda's
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
    ]
    found = [
        next((folder for folder in folders if (folder / header).exists()), None)
        for header in ("cuda_runtime_api.h", "crt/host_config.h")
    ]
    return () if None in found else tuple(dict.fromkeys(filter(None, found)))
