"""Installing, the first build, and what goes wrong with it."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest
import torch

import graphtrace
from graphtrace.runtime.native import build, target
from tests.support.helpers import ROOT, cli, python

USE = "import graphtrace, torch; x = torch.ones(9); print(graphtrace.snapshot().holders[0].bytes)"


@pytest.mark.slow
@pytest.mark.builds
def test_a_wheel_builds_once_for_eight_processes_after_a_killed_builder(tmp_path):
    checkout, site, cache = tmp_path / "checkout", tmp_path / "my pâckages", tmp_path / "a cache"
    for name in ("graphtrace", "csrc"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "CMakeLists.txt"):
        shutil.copy(ROOT / name, checkout)
    made = python("-m", "build", "--no-isolation", cwd=checkout)  # the wheel comes from the sdist
    assert made.returncode == 0, made.stderr
    shutil.unpack_archive(*checkout.glob("dist/*.whl"), site, "zip")
    shutil.rmtree(checkout)
    assert (site / "graphtrace/py.typed").exists() and list(site.rglob("extension.pyi"))

    def start():
        return subprocess.Popen(
            [sys.executable, "-c", f"{USE}; assert {str(site)!r} in graphtrace.__file__"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(site), "GRAPHTRACE_CACHE": str(cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    with start() as killed:
        next(line for line in killed.stderr if "building" in line)
        os.killpg(killed.pid, signal.SIGKILL)
    outputs = [process.communicate(timeout=900) for process in [start() for _ in range(8)]]
    assert [stdout for stdout, _ in outputs] == ["36\n"] * 8, outputs
    assert sum("built in" in stderr for _, stderr in outputs) == 1


def test_a_moved_read_only_cache_needs_no_compiler(tmp_path):
    built = target.current().cached_library().parent
    assert cli("build").stdout.strip() == str(built / "extension.so")
    shutil.copytree(built, tmp_path / built.name).chmod(0o555)
    before = sorted(tmp_path.rglob("*"))
    result = python("-c", USE, env={"GRAPHTRACE_CACHE": str(tmp_path), "PATH": "", "CXX": "none"})
    assert (result.stdout, result.stderr, sorted(tmp_path.rglob("*"))) == ("36\n", "", before)


@pytest.mark.parametrize("verb", ["build", "doctor"])
def test_no_compiler(tmp_path, verb):
    result = cli(verb, env={"GRAPHTRACE_CACHE": str(tmp_path), "PATH": "", "CXX": ""})
    assert result.returncode and "apt install g++" in result.stderr + result.stdout


def test_a_script_runs_on_when_the_extension_cannot_be_built(tmp_path):
    (tmp_path / "train.py").write_text("import torch; print('trained')")
    result = cli("run", "train.py", cwd=tmp_path, env={"GRAPHTRACE_CACHE": "/proc/cache"})
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "set GRAPHTRACE_CACHE to a folder that you can write to" in result.stderr


def test_no_python_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(graphtrace.BuildError, match=r"apt install python3\.\d+-dev"):
        build.python_headers()


def test_each_torch_has_its_own_build_and_an_unsupported_one_is_named(monkeypatch):
    key = target.current().key
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert target.current().key != key
    monkeypatch.setattr(torch, "__version__", "2.4.0")
    with pytest.raises(graphtrace.BuildError, match="supports torch 2.11 to 2.16, not 2.4.0"):
        target.current()


def test_doctor():
    result = cli("doctor")
    assert result.returncode == 0 and "node hook   works" in result.stdout
