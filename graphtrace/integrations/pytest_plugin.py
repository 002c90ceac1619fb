"""The `no_leaks` marker and the `assert_no_leaks` fixture. Until one is used, nothing is loaded."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "no_leaks(warmup=8, steps=16): call the test repeatedly, and fail if tensor memory grows",
    )


def _assert_no_leaks(step: Callable[[], object], **options: int) -> None:
    __tracebackhide__ = True
    from graphtrace.leaks import find_leaks

    report = find_leaks(step, **options)
    if report.leaks:
        pytest.fail(str(report), pytrace=False)


@pytest.fixture
def assert_no_leaks() -> Callable[..., None]:
    """assert_no_leaks(step, warmup=8, steps=16) fails the test with graphtrace's report."""
    return _assert_no_leaks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    marker = item.get_closest_marker("no_leaks")
    if marker is None:
        return (yield)
    is_plain = isinstance(item, pytest.Function) and type(item).runtest is pytest.Function.runtest
    if not is_plain or marker.args or inspect.iscoroutinefunction(getattr(item, "obj", None)):
        pytest.fail(
            "no_leaks marks plain test functions, and takes only warmup= and steps=", pytrace=False
        )
    assert isinstance(item, pytest.Function)
    test = item.obj

    @functools.wraps(test)
    def repeated(**fixtures: object) -> None:
        _assert_no_leaks(functools.partial(test, **fixtures), **marker.kwargs)

    item.obj = repeated
    try:
        return (yield)
    finally:
        item.obj = test
