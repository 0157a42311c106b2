import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.device import CPU, collect_environment
from bench.storage.records import Results, ScoreDetails, TrialFailure, TrialResult
from bench.storage.results import read_results, write_results
from bench.storage.status import Outcome, Status

OVERRIDE_VALUES = st.one_of(st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text(max_size=200))


@pytest.fixture(scope="module")
def environment():
    return collect_environment(CPU, 1)


@given(st.text(), st.dictionaries(st.text(), OVERRIDE_VALUES, max_size=3), st.none() | st.floats(0, 1))
def test_results_round_trip(tmp_path_factory, environment, text, overrides, score):
    identity = {"name": text, "model": text, "dataset": text, "metric": "accuracy", "setting": overrides}
    if score is None:
        record = TrialFailure(**identity, status=Status(Outcome.FAILED, text))
    else:
        scores = dict.fromkeys(["train_score", "val_score", "test_score"], score)
        record = TrialResult(**identity, **scores, train_seconds=1.0, test=ScoreDetails(1, [score], 1))
    results = Results(text, "", environment, overrides, trials={text: record})
    run_directory = tmp_path_factory.mktemp("run")
    write_results(run_directory, results)
    assert read_results(run_directory) == results


def test_newer_format_version_is_rejected(cli, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format_version": 99}))
    exit_status, output = cli("report", tmp_path)
    assert exit_status == 2
    assert "format version 99" in output


def test_truncated_results_file_is_rejected(cli, tmp_path):
    (tmp_path / "results.json").write_text('{"format_version": 1, "tri')
    exit_status, output = cli("report", tmp_path)
    assert exit_status == 2
    assert "corrupt" in output
