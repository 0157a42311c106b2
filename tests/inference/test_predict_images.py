"""Tests of training on an image directory and predicting new image files."""

from dataclasses import replace

import pytest

import bench
from bench.reporting.page import render_page
from bench.storage.results import write_results

pytestmark = pytest.mark.integration

# These names must be escaped in CSV and HTML output.
CLASS_NAMES = ("=SUM(A1)", "<script>$x$", "eel")


@pytest.fixture(scope="module")
def imbalanced_run(shared_run, tmp_path_factory, make_labeled_images, write_image_directories):
    dataset = write_image_directories(tmp_path_factory.mktemp("images"), make_labeled_images(CLASS_NAMES, 60)[45:])
    return shared_run("mlp,cnn", dataset=dataset)


@pytest.fixture(scope="module")
def report_html(imbalanced_run):
    return render_page([imbalanced_run])


@pytest.fixture
def unseen_images(tmp_path, make_labeled_images, write_image_directories):
    return write_image_directories(tmp_path / "unseen", make_labeled_images(CLASS_NAMES, 2, seed=5))


def test_report_describes_class_imbalance(report_html):
    assert "majority class" in report_html
    assert "Balanced accuracy" in report_html


def test_report_escapes_class_names(report_html):
    assert "&lt;script&gt;$x$" in report_html
    assert "<script>$" not in report_html


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_predict_classifies_unseen_images(imbalanced_run, unseen_images, model):
    predictions = bench.predict(imbalanced_run, unseen_images, model)
    assert predictions.label.tolist() == [file.split("/")[0] for file in predictions.file]


def test_csv_output_escapes_formulas(imbalanced_run, unseen_images, tmp_path):
    bench.predict(imbalanced_run, unseen_images, "cnn", out=tmp_path / "out.csv")
    assert ",'=SUM(A1)," in (tmp_path / "out.csv").read_text()


def test_predict_selects_seed_by_validation_score(
    run, no_html_report, tmp_path, make_labeled_images, write_image_directories
):
    image_directory = write_image_directories(tmp_path / "images", make_labeled_images())
    result = run(dataset=image_directory, seeds="0,1", epochs=1)
    expected = [bench.predict(run(dataset=image_directory, seeds=seed, epochs=1), image_directory) for seed in (0, 1)]
    assert not expected[0].equals(expected[1])
    for seed in (0, 1):
        for name, record in result.results.trials.items():
            is_best = record.seed == seed
            result.results.trials[name] = replace(record, val_score=float(is_best), test_score=float(not is_best))
        write_results(result.folder, result.results)
        assert bench.predict(result.folder, image_directory).equals(expected[seed])
