"""The report's page, in a real browser."""

import os
import shutil
from dataclasses import replace

import pytest

from gaudi_models.report.writing import write_report
from gaudi_models.suite.evidence import LayerError, Location
from gaudi_models.suite.results import Status
from tests.triage.runs import CASES, MARKUP, passed, result, run_of, scored, timed, wrong

QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run")


@pytest.fixture(scope="module")
def browser(leave_out, tmp_path_factory):
    chromium = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    if not (chromium and (driver := shutil.which("chromedriver"))):
        leave_out("left out: chromium and chromedriver are not on the path")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    profile, as_root = f"--user-data-dir={tmp_path_factory.mktemp('profile')}", ["--no-sandbox"] * (os.geteuid() == 0)
    for argument in ("--headless", "--disable-gpu", profile, *QUIET, *as_root):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture
def page(browser, tmp_path):
    for day in (1, 2):
        write_report(tmp_path, run_of([*map(passed, CASES), timed(0.01)], day))
    results = [wrong(case, padded=True) if case.attention == "flash_causal" else passed(case) for case in CASES[1:]]
    first = next(index for index, each in enumerate(results) if each.status is Status.REGRESSION)
    layers = [LayerError(0, "q_proj", 0.001, 0.01), LayerError(1, "attention", 1e30, 0.01)]
    results[first] = replace(results[first], location=Location("layer 1, attention mask", None, layers))
    others = [result(CASES[0], Status.ERROR, summary=MARKUP), timed(0.005, stale=True), scored(120)]
    browser.set_window_size(1200, 900)
    browser.get(write_report(tmp_path, run_of(results + others, 3, torch=MARKUP)).as_uri())
    return lambda selector: browser.find_elements("css selector", selector)


def test_the_grid_groups_and_figures_show(page):
    assert len(page(".grid .cell")) == len(CASES) + 2
    assert [tile.text.split()[0] for tile in page(".tile")] == ["100", "0", "0", "1", "0", "201"]
    assert page(".group h3")[0].text.startswith("flash_causal with padding, all models")
    assert page("#versions li")[0].text.startswith("torch: 2.0 → ")
    by_step, by_layer = page(".case[open] svg")
    assert [len(plot.find_elements("css selector", "circle.over")) for plot in (by_step, by_layer)] == [2, 1]
    assert len(page("#throughput ~ div")[0].find_elements("css selector", "circle")) == 3
    assert "stale baseline" in page("#throughput ~ div")[0].text
    assert "60.0 (53.1 to 66.5)" in page("#lm-eval ~ div")[0].text


def test_every_dot_lies_inside_its_plot(page):
    for plot in page(".case[open] svg"):
        box = plot.rect
        for dot in plot.find_elements("css selector", "circle"):
            assert box["x"] <= dot.rect["x"] <= box["x"] + box["width"]
            assert box["y"] <= dot.rect["y"] <= box["y"] + box["height"]


def test_what_a_model_wrote_is_text_and_the_page_loads_nothing(page, browser):
    assert [mark.text for mark in page(".case[open] mark")] == ["sea", MARKUP.replace("\x1b", "\\x1b")]
    assert page("script, img, link, iframe") == []
    assert browser.title.startswith("failed")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_a_red_cell_opens_its_case(page):
    cell = page(".grid .REGRESSION")[-1]
    [case] = page(cell.get_dom_attribute("href"))
    assert not case.is_displayed()
    cell.click()
    assert f"gaudi-models triage {cell.get_dom_attribute('title').partition(':')[0]}" in case.text
    assert case.is_displayed()


def test_a_narrow_window_does_not_scroll_sideways(page, browser):
    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
