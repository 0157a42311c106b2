import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench import Recipe
from bench.config.specs import ModelSpec, TrialSpec
from bench.runner.sweeps import expand_grid
from bench.storage.results import write_results
from processes import SCORE_COLUMNS

pytestmark = pytest.mark.usefixtures("no_html_report")
OVERRIDE_VALUES = st.one_of(st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text(max_size=200))
SWEEPS = st.dictionaries(
    st.sampled_from("abcd"), st.lists(OVERRIDE_VALUES, min_size=1, max_size=3, unique_by=str), max_size=3
)


def list_trial_names(sweep):
    return [TrialSpec(ModelSpec("timm:a", ""), "", Recipe(), setting=values).name for values in expand_grid(sweep)]


@given(SWEEPS)
def test_each_grid_point_has_unique_trial_name(sweep):
    names = list_trial_names(sweep)
    assert len(names) == len(set(names)) == math.prod(map(len, sweep.values()))


@given(SWEEPS)
def test_trial_names_are_valid_file_names(sweep):
    for name in list_trial_names(sweep):
        assert Path(name).name == name
        assert len(name.encode()) < 240


@pytest.mark.integration
def test_dry_run_lists_trials_from_config_and_arguments(cli, tmp_path):
    config_path = tmp_path / "sweep.toml"
    config_path.write_text('models = ["mlp", "cnn"]\ndataset = "digits"\nseeds = [5]\n[set]\nlr = [0.1, 0.2]\n')
    exit_status, output = cli(
        "run", "--config", config_path, "--seeds=0,1", "--set=dropout=0,0.3", "--dry-run", "--out", tmp_path / "run"
    )
    assert exit_status == 0
    assert "12 trials" in output  # The MLP has 8 trials. The CNN has 4, because it has no `dropout` argument.
    assert "mlp-seed1-dropout=0.3-lr=0.2\n" in output
    assert "cnn-seed0-lr=0.1\n" in output
    assert not (tmp_path / "run").exists()


def test_selection_ignores_test_score(run):
    result = run(set="lr=0,0.01", epochs=2)
    assert result.summary.selected.tolist() == [False, True]
    trials = result.results.trials
    trials["linear-seed0-lr=0.0"] = replace(trials["linear-seed0-lr=0.0"], test_score=1.0)
    write_results(result.folder, result.results)
    assert bench.load(result.folder).summary.selected.tolist() == [False, True]


def test_scores_are_independent_of_job_count(run):
    parallel_run, serial_run = (run("mlp", jobs=jobs, seeds="0,1,2", epochs=2, threads=1) for jobs in (2, 1))
    assert parallel_run.summary[SCORE_COLUMNS].equals(serial_run.summary[SCORE_COLUMNS])
