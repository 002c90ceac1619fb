"""The `no_leaks` marker and the `assert_no_leaks` fixture. Until one is used, nothing is loaded."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from graphtrace.reports.report import Report

Step = Callable[[], object]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "no_leaks(warmup=8, steps=16, ignore=[]): call the test repeatedly, and fail if it leaks",
    )


def _fail_on_leaks(report: "Report") -> None:
    __tracebackhide__ = True
    if report.leaks:
        pytest.fail(str(report), pytrace=False)


async def _check_async(step: Step, options: dict[str, Any]) -> None:
    __tracebackhide__ = True
    from graphtrace.leaks import find_leaks_async

    _fail_on_leaks(await find_leaks_async(step, **options))


class _Check:
    """Runs at once, or when awaited if the step needs the event loop that is running."""

    def __init__(self, step: Step, options: dict[str, Any]) -> None:
        __tracebackhide__ = True
        from graphtrace.leaks import NeedsAwait, find_leaks

        self.waiting: Callable[[], Awaitable[None]] | None = None
        try:
            _fail_on_leaks(find_leaks(step, **options))
        except NeedsAwait:
            self.waiting = functools.partial(_check_async, step, options)

    def __await__(self) -> Generator[Any, None, None]:
        waiting, self.waiting = self.waiting, None
        if waiting:
            yield from waiting().__await__()


@pytest.fixture
def assert_no_leaks() -> Iterator[Callable[..., Awaitable[None]]]:
    """assert_no_leaks(step, warmup=8, steps=16, ignore=[]) fails the test with the report."""
    checks = []

    def check(step: Step, **options: Any) -> _Check:
        __tracebackhide__ = True
        checks.append(_Check(step, options))
        return checks[-1]

    yield check
    if any(each.waiting for each in checks):
        pytest.fail(
            "an async step was never run: write `await assert_no_leaks(step)`", pytrace=False
        )


def _repeated(test: Callable[..., object], options: dict[str, Any]) -> Callable[..., object]:
    @functools.wraps(test)
    def plain(*arguments: object, **fixtures: object) -> None:
        __tracebackhide__ = True
        from graphtrace.leaks import find_leaks

        _fail_on_leaks(find_leaks(functools.partial(test, *arguments, **fixtures), **options))

    @functools.wraps(test)
    async def awaited(*arguments: object, **fixtures: object) -> None:
        __tracebackhide__ = True
        await _check_async(functools.partial(test, *arguments, **fixtures), options)

    return awaited if inspect.iscoroutinefunction(test) else plain


# The old style of wrapper, since pytest 7 refuses to load a plugin that has the new one.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    marker = item.get_closest_marker("no_leaks")
    if marker is None or not isinstance(item, pytest.Function):
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        test = item.obj
        repeated = _repeated(test, dict(marker.kwargs)) if not marker.args else _refuse_arguments
        patch.setattr(item, "obj", repeated)
        if item.instance is not None and inspect.iscoroutinefunction(test):
            # unittest looks an async test up on its instance.
            patch.setitem(vars(item.instance), item.originalname, repeated)
        yield


def _refuse_arguments(*_: object, **__: object) -> None:
    pytest.fail("no_leaks takes only warmup=, steps= and ignore=", pytrace=False)
