"""The HTML report's layout and interaction in Chromium."""

import functools
import shutil
from typing import NamedTuple

import pytest

import bench
from bench.reporting.overview import Summary
from bench.reporting.page import render_page, render_template
from bench.storage.figures import Chart
from synthetic_runs import AMP_CPU, GPU, SyntheticRunSpec

pytestmark = [pytest.mark.integration, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]
VIEWPORTS = {
    "phone": {"width": 390, "height": 844},
    "laptop": {"width": 1366, "height": 650},
    "desktop": {"width": 1920, "height": 1000},
}
LONG_NAMES = ("timm:vit_base_patch16_clip_224.openai_ft_in12k_in1k", "WWWWWWWWWWWWWWWWWWWWWWWW", "mlp", "cnn", "模型")
SYNTHETIC_REPORTS = {
    "default": [SyntheticRunSpec(2, noise=0.03)],
    "gpu": [SyntheticRunSpec(1, GPU, speedups={"amp": 1.5, "amp+compile": 2, "amp+graph": 4})],
    "speed": [SyntheticRunSpec(3, AMP_CPU, seed_count=0, batch_sizes=(1, 128))],
    "sweep": [SyntheticRunSpec(4, learning_rates=(0.0001, 0.001, 0.01, 0.1))],
    "table": [SyntheticRunSpec(5, is_table=True, folds=5)],
    "failed": [SyntheticRunSpec(6, AMP_CPU, models=LONG_NAMES, failure_rate=0.3)],
    "merged": [SyntheticRunSpec(7, AMP_CPU), SyntheticRunSpec(8, GPU), SyntheticRunSpec(9, is_table=True)],
}
REPORT_NAMES = [*SYNTHETIC_REPORTS, "long-labels", "study", "digits"]
LONG_SUMMARY_REPORTS = ("failed", "merged")  # Their summaries may exceed the viewport height.
# Returns the chart labels that are clipped or overlap, and the elements that are narrower than their content.
FIND_LAYOUT_ERRORS_SCRIPT = """() => {
  const errors = [];
  for (const svg of document.querySelectorAll("[role=img] svg")) {
    const frame = svg.getBoundingClientRect();
    const labels = [...svg.querySelectorAll("text")].map((text) => [text.textContent, text.getBoundingClientRect()]);
    labels.forEach(([name, box], index) => {
      const overflow = Math.max(
        frame.left - box.left, box.right - frame.right, frame.top - box.top, box.bottom - frame.bottom
      );
      if (overflow > 1) errors.push(`clipped: ${name}`);
      for (const [otherName, otherBox] of labels.slice(index + 1)) {
        const overlapWidth = Math.min(box.right, otherBox.right) - Math.max(box.left, otherBox.left);
        const overlapHeight = Math.min(box.bottom, otherBox.bottom) - Math.max(box.top, otherBox.top);
        if (overlapWidth > 0 && overlapHeight > 0.25 * Math.min(box.height, otherBox.height)) {
          errors.push(`overlap: ${name}, ${otherName}`);
        }
      }
    });
  }
  const selector = innerWidth < 900 ? "html, th, td, header .scroll" : "html, th, td, .scroll";
  for (const element of document.querySelectorAll(selector)) {
    if (element.scrollWidth > element.clientWidth + 1) errors.push(`too wide: ${element.textContent.slice(0, 60)}`);
  }
  return errors;
}"""


class Layout(NamedTuple):
    errors: list[str]
    summary_bottom: float  # The distance in pixels from the top of the page.


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def render_long_label_page():
    chart = Chart("Tiny values", "lines", "epoch", "validation average precision for a class with a long name")
    for epoch, value in enumerate((-0.000125, -0.000375)):
        chart.add_point("a", epoch, value)
    return render_template(Summary("", [], ["a"], chart), [], [])


@pytest.fixture(scope="module")
def measure_layouts(browser, request, tmp_path_factory):
    """Return a cached function that returns the layout of a report in REPORT_NAMES, keyed by viewport name."""

    def write_report(name):
        if name == "digits":
            return request.getfixturevalue("digits_run").report
        directory = tmp_path_factory.mktemp(name)
        if name == "study":
            return bench.study("weight-decay", epochs=5, out=directory, device="cpu", quiet=True).report
        if name == "long-labels":
            html = render_long_label_page()
        else:
            html = render_page([spec.generate_run(f"run{index}") for index, spec in enumerate(SYNTHETIC_REPORTS[name])])
        (directory / "report.html").write_text(html, encoding="utf-8")
        return directory / "report.html"

    @functools.cache
    def measure_report(name):
        layouts = {}
        with browser.new_page() as page:
            page.goto(write_report(name).as_uri())
            page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
            for viewport_name, viewport in VIEWPORTS.items():
                page.set_viewport_size(viewport)
                errors = page.evaluate(FIND_LAYOUT_ERRORS_SCRIPT)
                header = page.locator("header").bounding_box()
                layouts[viewport_name] = Layout(errors, header["y"] + header["height"])
        return layouts

    return measure_report


@pytest.mark.parametrize("report_name", REPORT_NAMES)
def test_content_is_not_clipped_or_overlapping(measure_layouts, report_name):
    for viewport_name, layout in measure_layouts(report_name).items():
        assert layout.errors == [], viewport_name


@pytest.mark.parametrize("report_name", [name for name in REPORT_NAMES if name not in LONG_SUMMARY_REPORTS])
def test_summary_fits_viewport(measure_layouts, report_name):
    for viewport_name, layout in measure_layouts(report_name).items():
        assert layout.summary_bottom <= VIEWPORTS[viewport_name]["height"], viewport_name


@pytest.fixture
def page(browser, digits_run):
    """Yield the report of `digits_run` in a phone viewport. A script error or network request fails the test."""
    page = browser.new_context(
        viewport=VIEWPORTS["phone"], permissions=["clipboard-read", "clipboard-write"]
    ).new_page()
    request_urls = []
    script_errors = []
    page.on("request", lambda request: request_urls.append(request.url))
    page.on("pageerror", lambda error: script_errors.append(error))
    page.goto(digits_run.report.as_uri())
    yield page
    page.context.close()
    assert [url for url in request_urls if not url.startswith(("data:", "file:"))] == []
    assert script_errors == []


def test_row_labels_are_sticky(page):
    table = page.locator("section .scroll").first
    label = table.locator("tbody th").first
    initial_x = label.bounding_box()["x"]
    assert table.evaluate("table => { table.scrollLeft = 1000; return table.scrollLeft }") > 50
    assert label.bounding_box()["x"] == initial_x


def test_enter_key_toggles_sort_order(page, digits_run):
    table = page.locator("section table").first
    ascending_models = digits_run.sizes.sort_values("params").model.tolist()
    for expected_models in (ascending_models, ascending_models[::-1]):
        table.get_by_role("button", name="Parameters").press("Enter")
        assert table.locator("tbody th").all_inner_texts()[:-1] == expected_models  # The dummy baseline is last.


def test_enter_key_copies_command(page, digits_run):
    page.get_by_role("button", name="Copy the command").press("Enter")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == digits_run.results.command


def test_charts_and_images_have_text_alternatives(page):
    assert page.locator("[role=img]").count() > 4
    assert page.locator("[role=img]:not([aria-label*=':']), img:not([alt])").count() == 0


def test_chart_text_uses_dark_mode_color_except_in_print(page):
    def get_text_color(**media):
        page.emulate_media(**media)
        return page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")

    light_color = get_text_color(color_scheme="light")
    assert get_text_color(color_scheme="dark") != light_color
    assert get_text_color(color_scheme="dark", media="print") == light_color


def test_print_layout_fits_a4_width(page):
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4 without its margins.
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
