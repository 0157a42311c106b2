import json
from dataclasses import replace

import pandas as pd
import pytest

import bench
from bench.analysis.scores import group_trials, select_best_groups
from bench.recipes import defaults
from bench.storage.records import ValidatedTrial
from bench.storage.results import RunStore, read_results, write_results
from shared_runs import create_plan

LOW_LR_MODEL_SOURCE = """
import math, bench
from torch import nn

def build(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 128), nn.ReLU(), nn.Linear(128, outputs))

ENTRY = bench.ModelEntry("bad", build, recipes={"tuned": bench.Recipe(optimizer="sgd", lr=1e-5)})
"""


@pytest.fixture(scope="module")
def search_options(tmp_path_factory):
    model_path = tmp_path_factory.mktemp("tuning") / "bad.py"
    model_path.write_text(LOW_LR_MODEL_SOURCE)
    return {"models": f"linear,{model_path}", "tune": 10, "set": "warmup=0.2", "threads": 1}


@pytest.fixture(scope="module")
def candidate_types():
    """Return the list to which `tuned_run` appends the type of each search record before serialization."""
    return []


@pytest.fixture(scope="module")
def tuned_run(search_options, shared_run, candidate_types):
    add_search_trial = RunStore.add_search_trial

    def record_candidate_type(store, record):
        candidate_types.append(type(record))
        add_search_trial(store, record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunStore, "add_search_trial", record_candidate_type)
        return shared_run(**search_options)


def normalize_tuning_table(table):
    """Return `table` without durations and in a row order that is independent of the completion order."""
    return table.drop(columns="train_seconds").sort_values(["model", "candidate", "epochs"], ignore_index=True)


class TestFinishedSearch:
    def test_improves_bad_recipe(self, tuned_run):
        default_row, tuned_row = tuned_run.summary.query("model == 'bad'").itertuples()
        assert default_row.test_score < 0.3
        assert tuned_row.test_score > 0.93
        assert tuned_row.selected
        assert not default_row.selected

    def test_report_describes_ranking_change_and_importances(self, tuned_run):
        html = bench.report(tuned_run).read_text()
        assert "The ranking changed, to bad, then linear" in html
        assert "Hyperparameter importance for bad" in html

    def test_base_recipe_has_highest_importance(self, tuned_run):
        assert tuned_run.results.searches[f"bad-seed{2**32 - 2}"].importances["base"] > 0.5

    def test_loaded_model_is_tuned_configuration(self, tuned_run):
        _, tuned_row = tuned_run.summary.query("model == 'bad'").itertuples()
        assert tuned_run.model("bad").temperature == tuned_row.temperature

    @pytest.mark.parametrize("model", ["linear", "bad"])
    def test_models_have_equal_budgets(self, tuned_run, model):
        rows = pd.read_csv(tuned_run.folder / "tuning.csv").query("model == @model")
        assert rows.epochs.tolist() == [1] * 10 + [3] * 2
        assert rows.lr.nunique() >= 9

    @pytest.mark.parametrize("model", ["linear", "bad"])
    def test_promotes_lowest_validation_losses(self, tuned_run, model):
        rows = pd.read_csv(tuned_run.folder / "tuning.csv").query("model == @model")
        best_candidates = rows.query("epochs == 1 and candidate > 0").nsmallest(2, "val_loss").candidate
        assert set(rows.query("epochs == 3").candidate) == set(best_candidates)

    def test_preserves_user_overrides(self, tuned_run):
        assert set(pd.read_csv(tuned_run.folder / "tuning.csv").warmup) == {0.2}

    def test_candidates_are_not_evaluated_on_test_split(self, tuned_run, candidate_types):
        assert candidate_types == [ValidatedTrial] * 24
        records = json.loads((tuned_run.folder / "results.json").read_bytes())["search_trials"]
        assert len(records) == 24
        assert not any(record.keys() & {"test", "test_score"} for record in records)

    def test_candidates_write_no_files(self, tuned_run):
        assert all("candidate" in name for name in tuned_run.results.search_trials)
        assert not list(tuned_run.folder.glob("*/*candidate*"))

    @pytest.mark.parametrize("improvement,is_selected", [(0.01, False), (0.04, True)])
    def test_selection_requires_improvement_above_noise(self, tuned_run, improvement, is_selected):
        default_group, tuned_group = (group for group in group_trials(tuned_run.results) if group.model == "linear")
        default_group.trials = [replace(default_group.records[0], val_score=0.9)]
        tuned_group.trials = [replace(tuned_group.records[0], val_score=0.9 + improvement)]
        assert select_best_groups([default_group, tuned_group]) == [tuned_group if is_selected else default_group]


def test_search_resumes_identically_with_more_jobs_and_seeds(run, tuned_run, search_options, tmp_path, no_html_report):
    results = read_results(tuned_run.folder)
    finished_candidates = dict(list(results.search_trials.items())[:7])
    write_results(tmp_path, replace(results, trials={}, searches={}, search_trials=finished_candidates))
    resumed_run = run(**search_options, jobs=2, seeds="0,1", out=tmp_path)
    assert finished_candidates.items() <= resumed_run.results.search_trials.items()
    pd.testing.assert_frame_equal(normalize_tuning_table(resumed_run.tuning), normalize_tuning_table(tuned_run.tuning))
    assert resumed_run.summary.query("seed == 0").test_score.tolist() == tuned_run.summary.test_score.tolist()


def test_best_candidate_is_preserved_after_default_recipe_changes(run, no_html_report, monkeypatch):
    options = {"tune": 2, "epochs": 1, "recipe": "general"}
    original_run = run(**options)
    monkeypatch.setattr(defaults, "GENERAL_RECIPE", replace(defaults.GENERAL_RECIPE, weight_decay=0.5))
    assert create_plan(**options).trials[0].recipe.weight_decay == 0.5
    resumed_run = run(**options, seeds="0,1", out=original_run.folder)
    expected_recipe = original_run.results.trials["linear-seed0-arm=searched"].recipe
    assert resumed_run.results.trials["linear-seed1-arm=searched"].recipe == expected_recipe


def test_each_fold_is_searched_separately(run, house_table, no_html_report):
    result = run(dataset=house_table, target="price", folds=2, tune=3, epochs=10, set="num_iterations=30")
    assert not result.failures
    assert result.tuning.groupby(["model", "fold"]).size().tolist() == [4] * 4
    assert len(result.summary) == len(result.baselines) == 4


@pytest.mark.parametrize("options", [{"measure": "speed"}, {"set": "lr=0.1,0.2"}, {"epochs": 0}], ids=str)
def test_tune_rejects_incompatible_options(options):
    with pytest.raises(bench.BadInputError, match="--tune"):
        create_plan(tune=5, **options)
