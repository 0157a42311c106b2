"""The rules for a fair comparison that apply to a single trial: no data leakage, and complete training times."""

import shutil
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest

from bench.config.modes import FP32
from bench.config.specs import ModelInstanceSpec
from bench.data.dataset import INPUTS_FILENAME, ROWS_FILENAME, TABLE_FILENAME, Dataset
from bench.data.splits import RowMetadata
from bench.device import CPU
from bench.modeling.weights import read_tensors
from bench.registry.lookup import load_model_entry
from bench.storage.run_directory import get_checkpoint_path, get_predictions_path
from bench.training import loop, network, trial
from bench.training.estimator import build_trial_samples
from bench.training.predictor import Predictor
from bench.training.step import TrainStep
from trials import get_epoch_losses, make_trial_requests, train_in_process

pytestmark = pytest.mark.integration

SCENARIOS = {
    "whitened mlp": {"models": "mlp", "set": "width=128"},
    "cnn": {"models": "cnn", "set": "width=6"},
    "regression": {"models": "mlp-256", "target": "price"},
    "cross-validated regression": {"models": "mlp-256", "target": "price", "folds": 3},
    "tabular classification": {"models": "mlp-256", "target": "garage"},
}
TABULAR_SCENARIOS = [scenario for scenario, options in SCENARIOS.items() if "target" in options]
SECONDS_PER_HOUR = 3600


@pytest.fixture(scope="module")
def get_requests(tmp_path_factory, house_table):
    """Return a function that plans a scenario once and returns its trial requests."""
    table_file = tmp_path_factory.mktemp("data") / "houses.csv"
    house_table.to_csv(table_file, index=False)

    @cache
    def plan_scenario(scenario, **options):
        defaults = {"dataset": table_file if scenario in TABULAR_SCENARIOS else "digits", "epochs": 3}
        return make_trial_requests(tmp_path_factory.mktemp("run"), **defaults | SCENARIOS[scenario] | options)

    return plan_scenario


@pytest.fixture(scope="module")
def get_original_trial(get_requests):
    """Return a function that trains the first trial of a scenario once and returns its request and record."""

    @cache
    def train_scenario(scenario, **options):
        request = get_requests(scenario, **options)[0]
        return request, train_in_process(request)

    return train_scenario


def replace_split_samples(request, split_name, directory):
    """Return `request` for a dataset copy in `directory` whose split `split_name` has different inputs and targets."""
    dataset_directory = shutil.copytree(request.dataset_directory, directory / "dataset")
    dataset = Dataset(request.dataset_directory, request.folds)
    indices = getattr(dataset.get_split(request.trial.fold), split_name)
    if (dataset_directory / TABLE_FILENAME).exists():
        table = dataset.table.copy()
        table.loc[indices, "area"] = 3 * table.area[indices] + 5000
        table.loc[indices[0], "rooms"] = np.nan
        table.to_parquet(dataset_directory / TABLE_FILENAME)
    else:
        pixels = np.array(dataset.inputs)
        pixels[indices] = 255 - pixels[indices]
        np.save(dataset_directory / INPUTS_FILENAME, pixels)
    if not dataset.info.classes:  # Class labels must not change, because the split is stratified.
        targets = dataset.targets.copy()
        targets[indices] *= 10
        rows = RowMetadata(targets, dataset.keys, dataset.provided_splits, dataset.groups)
        np.savez(dataset_directory / ROWS_FILENAME, **rows._asdict())
    return replace(request, dataset_directory=dataset_directory, run_directory=directory)


def read_checkpoint(request):
    weights, metadata = read_tensors(get_checkpoint_path(request.run_directory, request.trial.name))
    return {name: weight.tolist() for name, weight in weights.items()}, metadata["images"], metadata["table"]


def read_predictions(request):
    with np.load(get_predictions_path(request.run_directory, request.trial.name)) as arrays:
        return pd.DataFrame(dict(arrays))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_test_split_affects_only_test_metrics(get_original_trial, scenario, tmp_path):
    request, original = get_original_trial(scenario)
    perturbed_request = replace_split_samples(request, "test", tmp_path)
    perturbed = train_in_process(perturbed_request)
    assert perturbed.test.group_means != original.test.group_means
    assert get_epoch_losses(perturbed) == get_epoch_losses(original)
    assert (perturbed.val_score, perturbed.best_epoch) == (original.val_score, original.best_epoch)
    assert read_checkpoint(perturbed_request) == read_checkpoint(request)


@pytest.mark.parametrize("scenario", TABULAR_SCENARIOS)
def test_tree_estimator_does_not_train_on_test_split(get_requests, scenario, tmp_path):
    request = next(request for request in get_requests(scenario) if not request.record.is_network)
    original = train_in_process(request)
    perturbed = train_in_process(replace_split_samples(request, "test", tmp_path))
    assert perturbed.test.group_means != original.test.group_means
    assert perturbed.train_score == original.train_score


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_validation_split_affects_validation_loss_but_not_training_loss(get_original_trial, scenario, tmp_path):
    request, original = get_original_trial(scenario)
    perturbed = train_in_process(replace_split_samples(request, "val", tmp_path))
    for original_epoch, perturbed_epoch in zip(original.curve, perturbed.curve, strict=True):
        assert perturbed_epoch.train_loss == original_epoch.train_loss
        assert perturbed_epoch.val_loss != original_epoch.val_loss


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_checkpoint_reproduces_best_epoch_scores(get_requests, scenario, tmp_path, monkeypatch):
    begin_epoch = TrainStep.begin_epoch

    def inject_fault_in_last_epoch(step, seed, epoch):
        begin_epoch(step, seed, epoch)
        if epoch == 2:
            step.lr_schedule.zero_()
            list(step.model.parameters())[-2].data.neg_()

    monkeypatch.setattr(TrainStep, "begin_epoch", inject_fault_in_last_epoch)
    request = replace(get_requests(scenario)[0], run_directory=tmp_path)
    record = train_in_process(request)
    dataset = Dataset(request.dataset_directory, request.folds)
    samples = build_trial_samples(dataset, dataset.get_split(request.trial.fold), request.trial.recipe)
    spec = ModelInstanceSpec(request.trial.model, samples.input_shape, dataset.info.outputs)
    predictor = Predictor.load(
        get_checkpoint_path(tmp_path, record.name), load_model_entry(spec.model), spec, FP32, CPU
    )

    def compute_score(indices):
        return samples.compute_score(predictor.predict_outputs(samples.inputs, indices), indices)

    best_score = (max if dataset.info.classes else min)(epoch.val_score for epoch in record.curve)
    assert record.best_epoch < 3
    assert compute_score(samples.split.val) == pytest.approx(best_score) == record.val_score
    assert compute_score(samples.split.test) == record.test_score


def test_seeds_and_models_share_split_and_epoch_count(tmp_path):
    test_splits = set()
    for request in make_trial_requests(tmp_path, models="linear,mlp-256", dataset="digits", seeds="0,1", epochs=2):
        assert len(train_in_process(request).curve) == 2
        test_splits.add(tuple(read_predictions(request).row))
    assert len(test_splits) == 1


def test_test_folds_partition_rows(get_requests, house_table, tmp_path):
    test_rows = []
    for request in get_requests("cross-validated regression"):
        if request.record.is_network:
            request = replace(request, run_directory=tmp_path)
            train_in_process(request)
            test_rows += read_predictions(request).row.tolist()
    assert sorted(test_rows) == list(range(len(house_table)))


def test_record_stores_scaled_recipe(get_requests, tmp_path, monkeypatch):
    used_recipes = []
    monkeypatch.setattr(loop, "check_step", lambda step: used_recipes.append(step.recipe))
    request = replace(get_requests("regression")[0], run_directory=tmp_path)
    assert train_in_process(request).recipe == used_recipes[0] != request.trial.recipe


# Each stage of a three-epoch trial: its owner, its name, and how many of its calls `train_seconds` must include.
TRIAL_STAGES = [
    (trial, "build_trial_samples", 1),
    (network, "fit_preprocessor", 1),
    (network, "initialize_weights", 1),
    (network, "BatchLoader", 1),
    (loop, "check_step", 1),  # Includes compilation.
    (TrainStep, "begin_epoch", 3),
    (network, "ValidationResult", 3),
    (network, "calibrate_trial", 1),
    (network, "merge_factors", 1),
    (network, "merge_preprocessor", 1),
    (network, "build_model", 0),
    (trial, "Dataset", 0),
    (network, "save_and_evaluate_model", 0),
]


@pytest.fixture(scope="module")
def stage_calls(get_requests, tmp_path_factory):
    """Run one trial, and return for each stage the number of calls in total and in `train_seconds`.

    A call of stage `index` advances the clock by `base**index` hours, so digit `index` of the training time in hours,
    written in `base`, is the number of its calls that were timed.
    """
    base = 5
    read_clock = time.perf_counter
    hours_per_call = {name: base**index for index, (_, name, _) in enumerate(TRIAL_STAGES)}
    call_counts = Counter()

    def wrap_stage(name, function):
        def count_call(*arguments, **options):
            call_counts[name] += 1
            return function(*arguments, **options)

        return count_call

    def read_fake_clock():
        return read_clock() + SECONDS_PER_HOUR * sum(hours_per_call[name] for name in call_counts.elements())

    request = replace(get_requests("whitened mlp")[0], run_directory=tmp_path_factory.mktemp("stages"))
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, _ in TRIAL_STAGES:
            patch.setattr(owner, name, wrap_stage(name, getattr(owner, name)))
        patch.setattr(time, "perf_counter", read_fake_clock)
        train_hours = round(train_in_process(request).train_seconds / SECONDS_PER_HOUR)
    timed_counts = {name: train_hours // hours % base for name, hours in hours_per_call.items()}
    return SimpleNamespace(total=call_counts, timed=timed_counts)


@pytest.mark.parametrize("stage,expected_count", [(name, count) for _, name, count in TRIAL_STAGES])
def test_train_seconds_includes_only_training_stages(stage_calls, stage, expected_count):
    assert stage_calls.total[stage] > 0
    assert stage_calls.timed[stage] == expected_count


@pytest.fixture(scope="module")
def tree_trial(get_requests):
    """Train LightGBM with seed 7, with a clock that each fit advances by one hour. Return the record and fit seeds."""
    read_clock = time.perf_counter
    train_booster = lightgbm.train
    fit_seeds = []

    def record_seed(parameters, *arguments, **options):
        fit_seeds.append(parameters["seed"])
        return train_booster(parameters, *arguments, **options)

    request = next(request for request in get_requests("regression", seeds="7") if not request.record.is_network)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lightgbm, "train", record_seed)
        patch.setattr(time, "perf_counter", lambda: read_clock() + SECONDS_PER_HOUR * len(fit_seeds))
        return SimpleNamespace(record=train_in_process(request), fit_seeds=fit_seeds)


def test_tree_estimator_uses_trial_seed(tree_trial):
    assert tree_trial.fit_seeds == [7]


def test_train_seconds_includes_tree_fit(tree_trial):
    assert tree_trial.record.train_seconds // SECONDS_PER_HOUR == 1


@pytest.mark.parametrize(
    "scenario,options,metric",
    [("cnn", {}, "accuracy"), ("regression", {}, "rmse"), ("regression", {"log_target": True}, "log_rmse")],
    ids=["accuracy", "rmse", "log_rmse"],
)
def test_test_score_matches_stored_predictions(get_original_trial, scenario, options, metric):
    request, record = get_original_trial(scenario, **options)
    predictions = read_predictions(request)
    if metric == "accuracy":
        expected_score = (predictions.predicted == predictions.target).mean()
    else:
        expected_score = ((predictions.predicted - predictions.target) ** 2).mean() ** 0.5
    assert record.metric == metric
    assert record.test_score == pytest.approx(expected_score)
    # Class indices and log prices are below 20, and prices are not.
    assert (predictions.target.max() < 20) == (metric != "rmse")
