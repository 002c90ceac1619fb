"""The supported range: `nox` builds the extension and runs the tests on each pair below."""

import nox

nox.options.default_venv_backend = "uv|virtualenv"

PAIRS = [
    ("3.12", "2.11"),
    ("3.11", "2.12"),
    ("3.13", "2.13"),
    ("3.11", "2.14"),
    ("3.13", "2.15"),
    ("3.14", "2.16"),
]


@nox.session
@nox.parametrize("python,torch", PAIRS, ids=[f"torch{torch}" for _, torch in PAIRS])
def tests(session: nox.Session, torch: str) -> None:
    session.install(f"torch=={torch}.*", "torchvision", "--editable", ".[test]")
    session.run("graphtrace", "build")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=4", "-ra", *session.posargs)
