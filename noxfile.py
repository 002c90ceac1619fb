"""The supported range: `nox` builds the extension and runs the tests on each pair below."""

import nox

nox.options.default_venv_backend = "uv|virtualenv"

PAIRS = [
    ("3.12", "2.11"),
    ("3.11", "2.12"),
    ("3.13", "2.13"),
    ("3.11", "2.14"),
    ("3.14", "2.15"),
    ("3.15", "2.16"),
]


@nox.session
@nox.parametrize("python,torch", PAIRS, ids=[f"torch{torch}" for _, torch in PAIRS])
def tests(session: nox.Session, torch: str) -> None:
    session.install(f"torch=={torch}.*", "torchvision", "--editable", ".[test]")
    session.run("graphtrace", "build")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=4", "-ra", *session.posargs)


CORE = ["tracing", "snapshot", "exact_bytes", "corpus", "find_leaks", "profile", "host", "harmless"]


@nox.session(python="3.12", venv_backend="micromamba|mamba|conda")
def conda(session: nox.Session) -> None:
    """Its torch keeps headers elsewhere, and calls through other relocations than the wheels do."""
    session.conda_install("pytorch-cpu>=2.11,<2.17", "torchvision", channel="conda-forge")
    session.install("--editable", ".[test]")
    session.run("graphtrace", "build")
    session.run("graphtrace", "doctor")
    files = [f"tests/integration/test_{name}.py" for name in CORE]
    session.run("pytest", "--numprocesses=auto", "-ra", "-m", "not slow", *files, *session.posargs)
