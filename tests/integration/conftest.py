import sys
import types

import pytest

from graphtrace.runtime.native.loader import extension


@pytest.fixture(scope="session", autouse=True)
def built():
    """Once, and not in each child process."""
    extension()


@pytest.fixture
def app(monkeypatch):
    """A module to keep things in, so that their paths start with "app."."""
    module = types.ModuleType("app")
    module.__file__ = __file__
    monkeypatch.setitem(sys.modules, "app", module)
    yield module
    vars(module).clear()
