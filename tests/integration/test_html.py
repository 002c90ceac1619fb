"""The HTML report, in a real browser."""

import re
import shutil
import sys
import types

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import graphtrace
from benchmarks.processes import in_new_process
from graphtrace.model.fit import Point as FitPoint
from graphtrace.model.host import Cause, Host, Share
from graphtrace.model.report import Process, Sample
from graphtrace.model.series import Point
from tests.support.helpers import cli, write

MARKUP = "</script><img src=x onerror=alert(1)>"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    tab, surprises, path = browser.new_page(), [], tmp_path / "report.html"
    for event in ("dialog", "pageerror"):
        tab.on(event, lambda each: surprises.append(each))
    tab.on("request", lambda each: each.url == path.as_uri() or surprises.append(each.url))

    def show(html):
        path.write_text(html)
        assert path.stat().st_size < 5_000_000
        tab.goto(path.as_uri())
        tab.wait_for_selector("body[data-ready]")
        return tab

    yield show
    assert surprises == []
    tab.close()


def leaky_page():
    app = sys.modules["app"] = types.ModuleType("app")
    app.__file__ = __file__
    app.log, app.second = {"</script><img src=x onerror=alert(1)>": []}, []  # only literals show
    layers = nn.Sequential(nn.Linear(64, 512), nn.Tanh())
    app.model = nn.ModuleDict({"<b>bold</b>": layers})

    def step():
        app.log[MARKUP].append(app.model["<b>bold</b>"](torch.ones(64, 64)).sum())
        app.second.append(torch.ones(4096))  # <i>comment</i>

    return graphtrace.find_leaks(step).to_html()


@pytest.fixture(scope="module")
def html():
    return in_new_process(leaky_page)


@pytest.fixture
def page(show, html):
    return show(html)


def labels(page):
    return " ".join(page.locator("#tree .box").all_text_contents())


def test_the_verdict_comes_first_and_markup_stays_text(page):
    assert page.inner_text("h1").startswith(f"Memory leaks: app.log[{MARKUP!r}]")
    assert re.search(r"^Memory leaks.*\d{4}-\d\d-\d\d", page.title())
    first, second = page.locator("article.leak").all_inner_texts()
    assert MARKUP in first and "TanhBackward0 saved result" in first
    assert re.search(r"At test_html.py:\d+:\s+- app.log.*\s+\+ app.log.*detach", first)
    assert "<i>comment</i>" in second
    assert page.locator("img, i").count() == 0
    assert {"peak", "growth began"} <= {*page.locator("#timeline .annotation").all_text_contents()}
    assert MARKUP in labels(page)
    for tree, words in {
        "module": ["<b>bold</b>.1: Tanh", "(outside any module)"],
        "line": ["test_html.py"],
        "category": ["leftovers from earlier", "weights"],
    }.items():
        page.click(f"[data-tree={tree}]")
        assert all(each in page.inner_text("#boxes") for each in words)


def test_search_has_one_rule_and_survives_going_back(page):
    page.fill("#search", "  SECOND app ")
    assert (
        page.locator("article.leak:visible").count() == 1 == page.locator("details:visible").count()
    )
    assert ".second" in labels(page) and ".log" not in labels(page)
    page.fill("#search", "no such name")
    assert "Nothing matches" in page.inner_text("#no-match")
    assert page.locator("section:visible h2").all_text_contents() == ["Memory over time"]
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    expect(page.locator("article.leak:visible")).to_have_count(
        0 if page.input_value("#search") else 2
    )


def test_the_keyboard_zooms_in_and_out(page):
    page.locator("[data-tree]").last.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert page.inner_text("#pointed").startswith("app: ")
    page.keyboard.press("Enter")
    expect(page.locator("#zoom button:visible")).to_have_count(2)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#zoom button:visible")).to_have_count(1)
    sizes = page.eval_on_selector_all(".box", "all => all.map(e => getComputedStyle(e).fontSize)")
    assert set(sizes) == {"12px"}


def luminance(colour):
    channels = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_switching_the_scheme_keeps_the_axes_and_the_contrast(page, scheme):
    def style(selector, name):
        return page.eval_on_selector(selector, f"e => getComputedStyle(e).{name}")

    page.emulate_media(color_scheme=scheme)
    expect(page.locator("#timeline .xtick text").first).to_have_css("fill", style("body", "color"))
    low, high = sorted(map(luminance, [style(".rate", "color"), style(".leak", "backgroundColor")]))
    assert high / low >= 4.5


def test_each_rank_has_one_colour_beside_the_cards_figures(show):
    timeline = [Sample(step, step, step << 20, 0, step << 20) for step in range(1, 9)]
    processes = [
        Process(rank, MARKUP, 1, 8, True, timeline, {"cpu": rank << 20}, 0, f"rank {rank}")
        for rank in range(3)
    ]
    points = [Point(step, step, 9 << 20) for step in range(1, 9)]
    host = Host(8, 9 << 20, 0, [Share(Cause.NATIVE, 9 << 20, 0)], [], points)
    report = graphtrace.Report(
        processes=processes, reserved=points, limit=10 << 20, host=host, measured="8 steps"
    )
    page = show(report.to_html())
    assert page.inner_text("h1") == "The job is healthy: no leak was found over 8 steps."
    legend = page.locator("#timeline .legendtext").all_text_contents()
    assert legend == ["rank 0", "rank 1", "rank 2", "reserved", "host"]
    expect(page.locator("#timeline")).to_contain_text("the card's limit")
    bars, lines = (
        page.eval_on_selector_all(selector, f"all => all.map(e => getComputedStyle(e).{name})")
        for selector, name in (
            ("#ranks .bar", "backgroundColor"),
            (".scatterlayer .js-line", "stroke"),
        )
    )
    assert bars == lines[:3]


DEAD = """
import torch
from torch import nn
model = nn.Sequential(*(m for _ in range(9) for m in (nn.Linear(64, 64), nn.GELU())))
raw = torch.ones(4096, 2048)
data = raw[:, :64].clone()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(data).sum().backward()
    optimizer.step()
"""


def test_the_profiles_page_has_savings_the_patch_and_remedies(show, tmp_path):
    cli("profile", "--format", "html", "-o", "page", write(tmp_path, DEAD), cwd=tmp_path)
    page = show((tmp_path / "page").read_text())
    assert "A patch lowers it to" in page.inner_text("h1")
    assert "+del raw" in page.inner_text("#patch") and "Checkpoint" in page.inner_text("main")
    assert "saved activations" in labels(page)


def test_fits_page_plots_the_peak_against_n(show):
    points = [FitPoint(n, n << 20, n < 5) for n in (2, 3, 4, 90)]
    page = show(
        graphtrace.Fit("cpu", 99 << 20, 90, 90 << 20, 90 << 20, 0, 1 << 20, points=points).to_html()
    )
    assert (
        page.inner_text("h1").endswith("is 90.") and page.locator("#timeline .point").count() == 3
    )
