from graphtrace.runtime.native import target

CACHE = str(target.cache_dir())  # pytester moves the home folder


def test_the_pytest_marker_and_fixture(pytester, monkeypatch):
    monkeypatch.setenv("GRAPHTRACE_CACHE", CACHE)
    pytester.makepyfile(
        """
        import asyncio, sys, unittest, pytest
        kept = []

        def test_inert():
            assert "torch" not in sys.modules and "graphtrace.leaks" not in sys.modules

        def step(keep):
            import torch
            kept.append(torch.ones(4096) if keep else None)

        @pytest.mark.no_leaks(steps=4)
        @pytest.mark.parametrize("keep", [False, True])
        def test_marked(keep):
            step(keep)

        @pytest.mark.parametrize("keep", [False, True])
        def test_fixture(assert_no_leaks, keep):
            assert_no_leaks(lambda: step(keep))

        async def serve(keep):
            await asyncio.sleep(0)
            step(keep)

        @pytest.mark.parametrize("keep", [False, True])
        def test_async_step(assert_no_leaks, keep):
            assert_no_leaks(lambda: serve(keep), steps=4)

        @pytest.mark.asyncio
        @pytest.mark.parametrize("keep", [False, True])
        async def test_awaited(assert_no_leaks, keep):
            await assert_no_leaks(lambda: serve(keep), steps=4)

        @pytest.mark.asyncio
        async def test_never_awaited(assert_no_leaks):
            assert_no_leaks(lambda: serve(True))

        @pytest.mark.asyncio
        @pytest.mark.no_leaks(steps=4)
        @pytest.mark.parametrize("keep", [False, True])
        async def test_marked_async(keep):
            await serve(keep)

        @pytest.mark.no_leaks(steps=4)
        class TestUnit(unittest.IsolatedAsyncioTestCase):
            def test_plain_False(self): step(False)
            def test_plain_True(self): step(True)
            async def test_async_False(self): await serve(False)
            async def test_async_True(self): await serve(True)

        @pytest.mark.no_leaks(steps=4, ignore=["kept"])
        def test_ignored():
            step(True)
        """
    )
    result = pytester.runpytest_subprocess("--strict-markers", "-rfE")
    result.assert_outcomes(passed=10, failed=7, errors=1)
    assert all("True" in line for line in result.outlines if line.startswith("FAILED"))
    result.stdout.fnmatch_lines(["*write `await assert_no_leaks(step)`", "Leak 1 of 1: *kept[[]*"])
