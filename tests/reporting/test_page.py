import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.reporting.page import render_page
from synthetic_runs import SyntheticRunSpec, skip_chart_rendering

RELEASED_RUNS_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "released"
GALLERY_PATTERN = r'<h3>(?:Top|Some top) confusions of [^<]*</h3>\n<div class="gallery">.*?</div>\n?'


def find_headings(html):
    return re.findall(r"<h2>(.*?)</h2>", html)


def render_synthetic_page(**spec_fields):
    with skip_chart_rendering():
        return render_page([SyntheticRunSpec(batch_sizes=(), **spec_fields).generate_run()])


@pytest.fixture(scope="module")
def digits_html(digits_run):
    return digits_run.report.read_text(encoding="utf-8")


def test_headline_has_test_scores(digits_run, digits_html):
    headline = re.search(r'<p class="headline">(.*?)</p>', digits_html)[1]
    assert all(f"{score:.1%}" in headline for score in digits_run.summary.test_score)


def test_page_has_main_sections(digits_html):
    expected_headings = {"Results", "Training cost", "Learning curves", "Speed", "Parameters by layer"}
    assert expected_headings < set(find_headings(digits_html))


def test_navigation_links_match_headings(digits_html):
    assert re.findall(r'<a href="#[\w-]+">(.*?)</a>', digits_html) == find_headings(digits_html)


def test_page_shows_command(digits_html):
    assert "--dataset digits" in digits_html


def test_expected_range_is_shown_only_for_its_dataset(digits_html):
    assert "30-40%" in render_synthetic_page()
    assert "30-40%" not in digits_html


def test_page_is_smaller_than_500_kb(digits_html):
    assert len(digits_html.encode()) < 500_000


def test_charts_have_axis_labels(digits_html):
    assert {"epoch", "loss", "accuracy", "fraction of parameters"} < set(re.findall(r">([^<>]+)</text>", digits_html))


def test_empty_sections_are_omitted():
    assert find_headings(render_synthetic_page(seed_count=0))[:2] == ["Results", "Parameters by layer"]


@pytest.mark.parametrize("models,expected", [(("mlp", "cnn"), False), (tuple("abcd"), True)])
def test_pareto_chart_requires_four_models(models, expected):
    assert ("Pareto" in render_synthetic_page(models=models)) == expected


def test_results_json_reproduces_page_except_galleries(digits_run, digits_html, tmp_path):
    shutil.copy(digits_run.folder / "results.json", tmp_path)
    assert bench.report(tmp_path).read_text(encoding="utf-8") == re.sub(GALLERY_PATTERN, "", digits_html)


def test_gallery_shows_most_frequent_confusion(run, tmp_path, make_labeled_images, write_image_directories):
    labeled_images = make_labeled_images(per_class=60)
    # Replace a third of the eels with cat images, which the model then predicts as cats.
    cat_images = [pixels for _, pixels in make_labeled_images(("cat",), seed=1)]
    labeled_images[-20:] = [("eel", pixels) for pixels in cat_images]
    with skip_chart_rendering():
        result = run(dataset=write_image_directories(tmp_path / "data", labeled_images), epochs=3)
    first_figure = re.search(GALLERY_PATTERN, result.report.read_text(encoding="utf-8"))[0].partition("</figure>")[0]
    assert "eel predicted as cat" in first_figure
    encoded_pngs = re.findall(r'base64,(.*?)"', first_figure)
    assert encoded_pngs
    for encoded_png in encoded_pngs:
        thumbnail = np.array(Image.open(io.BytesIO(base64.b64decode(encoded_png))))
        assert any(np.array_equal(thumbnail, pixels) for pixels in cat_images)


def test_run_from_released_version_has_gallery(tmp_path):
    with skip_chart_rendering():
        report_path = bench.report(RELEASED_RUNS_DIRECTORY / "images", out=tmp_path)
    assert re.search(GALLERY_PATTERN, report_path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def merged_report_path(digits_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("merged")
    return bench.report(*(shutil.copytree(digits_run.folder, directory / name) for name in ("cpu", "gpu")))


def test_merged_report_labels_models_by_run(merged_report_path):
    html = merged_report_path.read_text(encoding="utf-8")
    assert "mlp (cpu)" in html
    assert "cnn (gpu)" in html


def test_merged_report_does_not_overwrite_run_report(merged_report_path, digits_html):
    assert merged_report_path.parent.name == "cpu"
    assert merged_report_path.with_name("report.html").read_text(encoding="utf-8") == digits_html


def assert_fits_100_columns(status, output):
    assert status == 0
    assert 50 < max(map(len, output.splitlines())) <= 100


def test_list_output_fits_100_columns(cli):
    assert_fits_100_columns(*cli("list"))


def test_compare_output_fits_100_columns(cli, digits_run):
    assert_fits_100_columns(*cli("compare", digits_run.folder, digits_run.folder))
