"""The HTML report, in a real browser."""

import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import graphtrace
from graphtrace.model.report import Process, Sample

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
def page(browser, app, tmp_path):
    app.log, app.second = {"</script><img src=x onerror=alert(1)>": []}, []  # only literals show
    app.model = nn.ModuleDict({"<b>bold</b>": nn.Sequential(nn.Linear(64, 512), nn.Tanh())})

    def step():
        app.log[MARKUP].append(app.model["<b>bold</b>"](torch.ones(64, 64)).sum())
        app.second.append(torch.ones(4096))  # <i>comment</i>

    path = tmp_path / "report.html"
    path.write_text(graphtrace.find_leaks(step).to_html())
    assert path.stat().st_size < 5_000_000
    page, surprises = browser.new_page(), []
    for event in ("dialog", "pageerror"):
        page.on(event, lambda each: surprises.append(each))
    page.on("request", lambda each: each.url == path.as_uri() or surprises.append(each.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    assert surprises == []


def labels(page):
    return " ".join(page.locator("#tree text").all_text_contents())


def test_leaks_come_first_and_markup_stays_text(page):
    first, second = page.locator("article.leak").all_inner_texts()
    assert MARKUP in first and "TanhBackward0 saved result" in first
    assert "<i>comment</i>" in second
    assert page.locator("img, i").count() == 0
    assert page.locator("#timeline .scatterlayer .trace").count() == 2
    assert MARKUP in labels(page)
    page.click("[data-tree=module]")
    expect(page.locator("#tree")).to_contain_text("<b>bold</b>")
    page.click("[data-tree=line]")
    expect(page.locator("#tree")).to_contain_text("test_html.py")


def test_search(page):
    page.fill("#search", "app.second")
    assert page.locator("article.leak:visible").count() == 1
    assert ".second" in labels(page) and ".log" not in labels(page)


def test_zoom(page):
    page.locator("#tree .slice", has_text=".log").locator("path").first.dispatch_event("click")
    page.wait_for_function("() => document.getElementById('tree').data[0].level?.includes('.log')")
    assert MARKUP in labels(page)


def test_ranks_side_by_side(browser):
    timeline = [Sample(step, step, step << 20, 0, step << 20) for step in range(1, 9)]
    processes = [
        Process(rank, MARKUP, 1, 8, True, timeline, {"cpu": rank << 20}, 0, f"rank {rank}")
        for rank in range(3)
    ]
    page = browser.new_page()
    page.set_content(graphtrace.Report(processes=processes).to_html())
    page.wait_for_selector("body[data-ready]")
    assert page.locator("#ranks tr").count() == 3 == page.locator("#timeline .scatter").count()
