"""Installing, the first build, and what goes wrong with it."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest
import torch

import graphtrace
from graphtrace.runtime import hooks
from graphtrace.runtime.native import build, target
from graphtrace.runtime.native.loader import extension
from tests.support.helpers import ROOT, cli, isolated, python, write

USE = "import graphtrace, torch; x = torch.ones(9); print(graphtrace.snapshot().holders[0].bytes)"


def copy_of_the_sources(checkout):
    for name in ("graphtrace", "csrc"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "CMakeLists.txt"):
        shutil.copy(ROOT / name, checkout)
    return checkout


@pytest.mark.slow
@pytest.mark.builds
def test_a_wheel_builds_once_for_eight_processes_after_a_killed_builder(tmp_path):
    checkout, site, cache = tmp_path / "checkout", tmp_path / "my pâckages", tmp_path / "a cache"
    copy_of_the_sources(checkout)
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
    assert max(len(stderr.splitlines()) for _, stderr in outputs) <= 3
    run_example_in_a_child(tmp_path, site, GRAPHTRACE_CACHE=str(cache))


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


def test_doctor_lists_every_hook():
    result = cli("doctor")
    lines = [each for each in result.stdout.splitlines() if each.startswith("hook")]
    assert result.returncode == 0 and len(lines) == len(hooks.Proof)
    assert all(" works: " in each or " is in place: " in each for each in lines)


@isolated
def test_no_profile_is_given_without_the_hook_for_saved_tensors():
    extension().hook_saves = lambda: None
    with pytest.raises(graphtrace.BuildError, match="the saved tensors hook does not work"):
        graphtrace.profile(lambda: None)


def test_missing_torch_headers_are_not_blamed_on_the_compiler(tmp_path, monkeypatch):
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    moved = dataclasses.replace(target.current(), torch_dir=tmp_path / "torch")
    with pytest.raises(graphtrace.BuildError, match="torch's C\\+\\+ headers"):
        moved.torch_include()
    for name in target.NEEDED_HEADERS:
        write(tmp_path / "include", "", name)
    assert moved.torch_include() == tmp_path / "include"


@pytest.mark.parametrize("gibibytes, compilers", [(1, 1), (4, 2), (500, 8)])
def test_the_build_starts_no_more_compilers_than_memory_allows(monkeypatch, gibibytes, compilers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr(build.machine, "free_bytes", lambda _: gibibytes << 30)
    assert build.compilers_at_once() == compilers


def pip_install(folder, *words):
    result = python("-m", "pip", "install", "--target", folder, *words)
    assert result.returncode == 0, result.stderr
    return {"PYTHONPATH": str(folder)}


def run_example_in_a_child(folder, site, **variables):
    shutil.copy(ROOT / "examples/train.py", folder)
    launcher = "import subprocess, sys; subprocess.run([sys.executable, 'train.py'], check=True)"
    environment = {"PYTHONPATH": str(site), **variables}
    where = python(
        "-c", "import graphtrace; print(graphtrace.__file__)", cwd=folder, env=environment
    )
    assert str(site) in where.stdout
    result = cli("run", write(folder, launcher, "launch.py"), cwd=folder, env=environment)
    assert "Leak 1 of 1: train.main().trainer.history" in result.stderr, result.stderr


@pytest.mark.slow
def test_an_install_from_a_git_address_runs_the_example(tmp_path):
    checkout = copy_of_the_sources(tmp_path / "checkout")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=checkout, check=True, capture_output=True)
    pip_install(tmp_path / "site", "--no-deps", f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    run_example_in_a_child(tmp_path, tmp_path / "site")


@pytest.mark.slow
def test_the_plugin_leaves_a_suite_under_an_old_pytest_alone(tmp_path):
    environment = pip_install(tmp_path / "site", "pytest==7.2.*")
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the others need a newer one
    write(tmp_path, "def test_sum(): assert 1 + 1 == 2", "test_sum.py")
    words = "-p", "graphtrace.integrations.pytest_plugin", "test_sum.py"
    words += ("--assert=plain",)  # its rewriting fails on Python 3.14
    result = python("-m", "pytest", *words, cwd=tmp_path, env=environment)
    assert "pytest-7.2" in result.stdout and "1 passed" in result.stdout
