"""Training, saving, sweeping and tuning gradient boosting, and the default models for a table."""

import platform

import numpy as np
import pandas as pd
import pytest
from torch import nn

import bench
from bench.storage.run_directory import get_checkpoint_path, get_predictions_path
from bench.training.boosting import import_lightgbm
from shared_runs import copy_run, create_plan
from tables import make_numeric_table

BOOSTING = "gradient-boosting"
SEARCH_OPTIONS = {"tune": 6, "set": ["num_leaves=5", "num_iterations=50"]}


@pytest.fixture(scope="module")
def house_options(house_table):
    return {"dataset": house_table, "target": "price"}


@pytest.fixture(scope="module")
def default_run(shared_run, house_options):
    return shared_run(None, epochs=1, **house_options)


@pytest.fixture(scope="module")
def two_fold_run(shared_run, house_options):
    return shared_run(folds=2, epochs=1, **house_options)


@pytest.fixture(scope="module")
def search_run(shared_run, house_options):
    return shared_run(BOOSTING, **SEARCH_OPTIONS, **house_options)


def test_default_table_models(default_run):
    assert default_run.summary.model.tolist() == ["mlp", "mlp-table"]
    assert default_run.baselines.model.tolist() == [BOOSTING]
    assert f"--models mlp,mlp-table,{BOOSTING}" in default_run.results.command


def test_ambiguous_model_error_lists_boosting(default_run):
    with pytest.raises(bench.BadInputError, match=f"mlp, mlp-table, {BOOSTING}"):
        default_run.model()


@pytest.mark.parametrize("models", [None, "linear"])
def test_no_boosting_option_excludes_boosting(run, house_options, no_html_report, models):
    result = run(models, no_boosting=True, epochs=1, **house_options)
    assert result.baselines.empty
    assert not result.failures


class TestBoostingOnlyRun:
    @pytest.fixture(scope="class", params=[0, 2, 3], ids=["regression", "binary", "multiclass"])
    @classmethod
    def num_classes(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def table(cls, num_classes):
        features = make_numeric_table(400)
        if not num_classes:
            return features.assign(y=50 + 9 * features.a)
        return features.assign(y=pd.qcut(features.a, num_classes, labels=list("xyz"[:num_classes])).astype(str))

    @pytest.fixture(scope="class")
    @classmethod
    def boosting_run(cls, shared_run, table):
        return shared_run(BOOSTING, dataset=table, target="y")

    def test_report_lists_boosting_without_neural_networks(self, boosting_run):
        assert boosting_run.summary.empty
        assert BOOSTING in bench.report(boosting_run).read_text()

    def test_checkpoint_reproduces_test_predictions(self, boosting_run, table, num_classes):
        stored = np.load(get_predictions_path(boosting_run.folder, f"{BOOSTING}-seed0"))
        model = bench.load(boosting_run.folder).model()
        predictions = model.predict(table.drop(columns="y")).y.to_numpy()[stored["row"]]
        if num_classes:
            assert predictions.tolist() == ["xyz"[label] for label in stored["predicted"]]
        else:
            assert predictions == pytest.approx(stored["predicted"])

    def test_fits_target(self, boosting_run, num_classes):
        (row,) = boosting_run.baselines.itertuples()
        if num_classes:
            assert row.test_score > 0.9
            assert row.temperature > 0
        else:
            assert row.test_score < 3


def test_default_model_is_neural_network(two_fold_run):
    assert two_fold_run.model().name == "linear"


def test_cross_validated_boosting_predicts(two_fold_run, house_table):
    residuals = two_fold_run.model(BOOSTING).predict(house_table).price - house_table.price
    assert residuals.std() < 0.2 * house_table.price.std()


def test_boosting_has_no_module(two_fold_run):
    with pytest.raises(bench.BadInputError, match="not a neural network"):
        _ = two_fold_run.model(BOOSTING).module


def test_missing_checkpoint_is_retrained(run, default_run, house_options, no_html_report, tmp_path):
    run_directory = copy_run(default_run, tmp_path).folder
    checkpoint_path = get_checkpoint_path(run_directory, f"{BOOSTING}-seed0")
    checkpoint_path.unlink()
    resumed_run = run(BOOSTING, epochs=1, out=run_directory, **house_options)
    assert checkpoint_path.exists()
    assert resumed_run.baselines.test_score[0] == default_run.baselines.test_score[0]


def test_hyperparameter_sweep(run, house_options, no_html_report):
    result = run(set="num_iterations=1,200", epochs=1, **house_options)
    assert len(result.summary) == 1
    assert result.baselines.selected.tolist() == [False, True]


@pytest.mark.usefixtures("in_process_model_stats")
@pytest.mark.parametrize("other_models,expected_count", [([], 1), ([BOOSTING], 2)], ids=["implicit", "explicit"])
def test_shared_argument_is_swept_only_for_explicit_boosting(house_options, other_models, expected_count):
    def build(input_shape, outputs, learning_rate=0.1):
        return nn.Linear(input_shape[0], outputs)

    plan = create_plan([build, *other_models], set="learning_rate=0.1,0.2", **house_options)
    assert [trial.model.name for trial in plan.trials].count(BOOSTING) == expected_count


def test_search_adds_tuned_configuration(search_run):
    assert not search_run.failures
    assert search_run.baselines.setting.tolist() == ["", "searched"]


def test_search_varies_only_unset_hyperparameters(search_run):
    assert set(search_run.tuning.num_leaves) == {5}
    assert search_run.tuning.lambda_l2.nunique() == 6


def test_report_lists_searched_hyperparameters(search_run):
    assert "feature_fraction" in bench.report(search_run).read_text()


def test_resuming_preserves_finished_search(run, search_run, house_options, no_html_report, tmp_path):
    resumed_run = run(BOOSTING, out=copy_run(search_run, tmp_path).folder, **SEARCH_OPTIONS, **house_options)
    assert resumed_run.tuning.equals(search_run.tuning)


@pytest.mark.parametrize(
    "options,message",
    [
        ({"dataset": "digits", "target": None}, "requires a table"),
        ({"no_boosting": True}, "Pass only one of them"),
        ({"measure": "speed"}, "only for neural networks"),
        ({"set": "num_leaves=1"}, "from 2 to 4,096"),
        ({"set": "num_leafs=8"}, "num_leaves"),
        ({"set": "lr=0.1"}, "learning_rate"),
        ({"weights": "some.safetensors"}, "--weights requires a neural network"),
    ],
)
def test_unsupported_options_are_rejected(house_options, options, message):
    with pytest.raises(bench.BadInputError, match=message):
        create_plan(BOOSTING, **house_options | options)


def test_lightgbm_uses_single_thread_on_macos(monkeypatch):
    library = import_lightgbm().basic._LIB
    thread_limits = []
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert library.LGBM_SetMaxThreads(-1) == 0  # Verify that the function exists before it is mocked.
    monkeypatch.setattr(library, "LGBM_SetMaxThreads", thread_limits.append)
    import_lightgbm()
    assert thread_limits == [1]
