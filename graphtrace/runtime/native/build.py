"""Compiles the extension in a private folder, and publishes it to the cache by a rename."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from graphtrace.errors import BuildError
from graphtrace.runtime.native.target import Target, source_dir
from graphtrace.runtime.output import end_progress, say, show_progress
from graphtrace.supervisor import machine

LONGEST_WAIT_SECONDS = 600
MOST_JOBS, BYTES_FOR_EACH_JOB = 8, 1536 << 20
PROGRESS = re.compile(r"\[(\d+)/(\d+)\]")


def ensure_built(target: Target) -> Path:
    library = target.cached_library()
    if library.exists():
        return library
    compiler()
    python_headers()
    target.torch_include()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with _turn_to_build(library):
            if not library.exists():
                _build(target, library)
    except OSError as error:
        raise BuildError(
            f"cannot build the extension into {library.parent} ({error}): "
            "set GRAPHTRACE_CACHE to a folder that you can write to"
        ) from error
    return library


def compiler() -> str:
    chosen = os.environ.get("CXX", "").split()
    for name in chosen[:1] or ["c++", "g++", "clang++"]:
        if found := shutil.which(name):
            return found
    raise BuildError(
        f"no C++ compiler was found{f' (CXX is {chosen[0]})' if chosen else ''}: install g++ 11 or "
        "newer (apt install g++), or run `graphtrace build` where there is one and point "
        "GRAPHTRACE_CACHE at a copy of its cache"
    )


def python_headers() -> list[str]:
    folders = list(dict.fromkeys(map(sysconfig.get_path, ("include", "platinclude"))))
    if not Path(folders[0], "Python.h").exists():
        raise BuildError(
            f"Python's headers are missing from {folders[0]}: install them "
            f"(apt install python{sysconfig.get_python_version()}-dev)"
        )
    return folders


def configure_command(target: Target, folder: Path) -> list[str]:
    import cmake
    import ninja

    settings = {
        "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR, "ninja"),
        "CMAKE_CXX_FLAGS": os.environ.get("GRAPHTRACE_CXXFLAGS", ""),
        "PYTHON_EXECUTABLE": sys.executable,
        "PYTHON_INCLUDE": ";".join(python_headers()),
        "TORCH_DIR": target.torch_dir,
        "TORCH_INCLUDE": target.torch_include(),
        "TORCH_CXX11_ABI": int(target.cxx11_abi),
        "CUDA_INCLUDE": ";".join(map(str, target.cuda_include)),
    }
    command = [Path(cmake.CMAKE_BIN_DIR, "cmake"), "-GNinja", "-S", source_dir(), "-B", folder]
    return [*map(str, command), *(f"-D{name}={value}" for name, value in settings.items())]


@contextlib.contextmanager
def _turn_to_build(library: Path) -> Iterator[None]:
    """The lock only saves duplicate work. The kernel drops it when its owner is killed."""
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    announced = False
    with open(library.with_name("lock"), "w") as lock:
        while time.monotonic() < deadline and not library.exists():
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError):
                if not announced:
                    say("waiting for another process to build the extension")
                announced = True
                time.sleep(0.2)
            except OSError:  # a file system without locks
                break
        yield


def compilers_at_once() -> int:
    """A container sees all of its machine's cores, and may have little of its memory."""
    free = machine.free_bytes(os.getpid())
    affordable = MOST_JOBS if free is None else free // BYTES_FOR_EACH_JOB
    return max(min(MOST_JOBS, len(os.sched_getaffinity(0)), affordable), 1)


def _build(target: Target, library: Path) -> None:
    say(f"building the extension for torch {target.torch_version}; this happens once")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="graphtrace-build-") as folder:
        configure = configure_command(target, Path(folder))
        _run(configure)
        _run([configure[0], "--build", folder, "--parallel", str(compilers_at_once())])
        handle, partial = tempfile.mkstemp(dir=library.parent, suffix=".partial")
        os.close(handle)
        shutil.copy(Path(folder, library.name), partial)
        os.chmod(partial, 0o755)  # an image's cache is read by other users
        os.replace(partial, library)
    say(f"built in {time.monotonic() - started:.0f} s")


def _run(command: list[str]) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["NINJA_STATUS"] = "[%f/%t] "
    output = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        errors="replace",
    ) as process:
        assert process.stdout
        for line in process.stdout:
            if progress := PROGRESS.match(line):
                show_progress(f"compiling {progress[1]}/{progress[2]}")
            else:
                output.append(line[:400].rstrip())
    end_progress()
    if any("Killed" in line for line in output):
        raise BuildError(
            "the compiler was killed, most likely for lack of memory: it needs about 1.5 GiB. Run "
            "`graphtrace build` before the job starts, or where there is more"
        )
    if process.returncode:
        errors = [line for line in output if "error" in line.lower()][:10]
        raise BuildError(
            "the extension did not compile; it needs g++ 11 or newer, and CXX chooses another "
            "compiler:\n" + "\n".join(errors or output[-10:])
        )
