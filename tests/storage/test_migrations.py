"""Tests of the conversion of format 3, which stored descriptions in place of identifiers, to the current format."""

import json
from pathlib import Path

import pytest

from bench.config.specs import PretrainedInputConfig
from bench.storage.records import ModelFamily, Perturbation, TrialFailure, TrialResult
from bench.storage.results import read_results, write_results
from bench.storage.status import Outcome, Status

FORMAT_2_RUN = Path(__file__).parents[1] / "fixtures" / "released" / "format-2" / "images"
TRACEBACK = "Traceback (most recent call last):\n  File net.py\nValueError: a: b"


@pytest.fixture
def document():
    """Return the results of a released run as a format 3 document. Format 3 only added keys."""
    return json.loads((FORMAT_2_RUN / "results.json").read_bytes()) | {"format_version": 3}


@pytest.fixture
def read_document(tmp_path):
    def read(document):
        (tmp_path / "results.json").write_text(json.dumps(document), encoding="utf-8")
        return read_results(tmp_path)

    return read


@pytest.mark.parametrize(
    "text,expected",
    [
        ("not measured: the dataset is unavailable", Status(Outcome.NOT_MEASURED, "the dataset is unavailable")),
        ("out of memory", Status(Outcome.OUT_OF_MEMORY)),
        (f"failed: ValueError: a: b\n{TRACEBACK}", Status(Outcome.FAILED, "ValueError: a: b", TRACEBACK)),
    ],
)
def test_status_text_becomes_failure_record(document, read_document, text, expected):
    trial = document["trials"][0]
    trial |= {"status": text, "test_score": None, "train_score": None, "test": {}}
    record = read_document(document).trials[trial["name"]]
    assert isinstance(record, TrialFailure)
    assert vars(record.status) == vars(expected)
    assert str(record.status) == text.partition("\n")[0]
    assert len(record.curve) == len(trial["curve"]) > 0


def test_successful_trials_keep_their_scores(document, read_document):
    records = read_document(document).trials.values()
    assert all(isinstance(record, TrialResult) for record in records)
    assert [record.test_score for record in records] == [trial["test_score"] for trial in document["trials"]]


def test_dummy_scores_are_kept(document, read_document):
    trial = document["trials"][0]
    record = read_document(document).trials[trial["name"]]
    assert record.test.dummy_scores["accuracy"].value == trial["test"]["trivial"]["accuracy"]["value"]


def test_perturbation_labels_become_identifiers(document, read_document):
    trial = document["trials"][0]
    test = read_document(document).trials[trial["name"]].test
    assert list(test.perturbed_scores) == list(Perturbation)
    assert list(test.perturbed_scores.values()) == list(trial["test"]["disturbed"].values())
    assert test.perturbed_samples == trial["test"]["disturbed_samples"]


def test_family_descriptions_become_identifiers(document, read_document):
    families = {stats.model: stats.structure.family for stats in read_document(document).sizes.values()}
    assert (families["mlp"], families["cnn"]) == (ModelFamily.MLP, ModelFamily.CNN_WITH_BATCH_NORM)


def test_dataset_caveats_are_kept(document, read_document):
    document["datasets"][0]["doubts"] = ["Possible leak."]
    assert read_document(document).datasets["digits"].caveats == ["Possible leak."]


def test_pretrained_normalization_is_kept(document, read_document):
    stats = document["sizes"][0]
    stats["spec"]["normalisation"] = {"mean": [0.5], "deviation": [0.25], "size": 32}
    assert read_document(document).sizes[stats["name"]].spec.normalization == PretrainedInputConfig((0.5,), (0.25,), 32)


def test_migrated_results_round_trip(document, read_document, tmp_path):
    document["trials"][0]["status"] = "diverged: the loss was not finite in epoch 2"
    results = read_document(document)
    write_results(tmp_path, results)
    assert read_results(tmp_path) == results
    stored_failure = json.loads((tmp_path / "results.json").read_bytes())["trials"][0]
    assert stored_failure["status"]["outcome"] == "diverged"
    assert "test_score" not in stored_failure
