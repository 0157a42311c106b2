import base64
import copy
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from bench.analysis.scores import TrialGroup, compute_score_difference, group_trials, is_significantly_better
from bench.reporting.scores import describe_expected_ranges, describe_model_fit, format_headline
from bench.storage.records import EpochRecord
from bench.storage.status import Outcome
from bench.tasks import REGRESSION
from synthetic_runs import SyntheticRunSpec

T_QUANTILE_3_SEEDS = 4.303  # The 97.5% quantile of Student's t distribution with 2 degrees of freedom.
SYNTHETIC_GROUP = group_trials(SyntheticRunSpec(batch_sizes=()).generate_run().results)[0]


def make_group(name, *group_means_by_seed, template=SYNTHETIC_GROUP, **fields):
    """Return a trial group with one record per seed, from its mean score in each of 100 groups of test samples."""
    record = template.records[0]
    records = [
        replace(
            record,
            seed=seed,
            test_score=sum(group_means) / 100,
            test=replace(record.test, group_means=group_means, hits=None),
            **fields,
        )
        for seed, group_means in enumerate(group_means_by_seed)
    ]
    return TrialGroup(name, {}, template.data, replace(copy.deepcopy(template.model_stats), model=name), records)


def make_group_with_correct_count(correct_count, sample_count=359):
    """Return a trial group that classifies the first `correct_count` test samples correctly."""
    group = make_group("a", [1] * 100)
    (record,) = group.records
    correct_mask = base64.b64encode(np.packbits(np.arange(sample_count) < correct_count)).decode()
    test_details = replace(record.test, hits=correct_mask, samples=sample_count)
    return replace(group, records=[replace(record, test_score=correct_count / sample_count, test=test_details)])


def make_rmse_group(*squared_errors_by_seed):
    group = make_group("a", *squared_errors_by_seed)
    records = [replace(record, test_score=record.test_score**0.5) for record in group.records]
    return replace(group, data=replace(group.data, task=REGRESSION), records=records)


def test_small_consistent_difference_is_significant():
    base = make_group("a", [0.2, 0.8] * 50)
    improved = make_group("b", [0.21, 0.81] * 50)
    assert is_significantly_better(improved, base)
    assert not is_significantly_better(base, improved)
    assert "b beats a by 1.0 points" in format_headline([base, improved])


def test_small_noisy_difference_is_tie():
    base = make_group("a", [0.2, 0.8] * 50)
    noisy = make_group("b", [0.81, 0.21] * 50)
    assert not is_significantly_better(noisy, base)
    assert not is_significantly_better(base, noisy)
    assert "within noise" in format_headline([base, noisy])


@pytest.mark.parametrize("disagreement_count,is_significant", [(4, False), (5, False), (6, True)])
def test_significance_requires_exact_paired_test(disagreement_count, is_significant):
    first, second = map(make_group_with_correct_count, (350, 350 + disagreement_count))
    assert is_significantly_better(second, first) == is_significant
    assert (compute_score_difference(first, second).low > 0) == is_significant
    assert ("beats" in format_headline([first, second])) == is_significant


def test_intervals_include_seed_variance():
    multi_seed_group = make_group("b", [0.45] * 100, [0.55] * 100, [0.65] * 100)
    difference = compute_score_difference(make_group("a", [0.5] * 100), multi_seed_group)
    assert difference.half_width == pytest.approx(T_QUANTILE_3_SEEDS * 0.1 / 3**0.5, rel=1e-3)
    assert multi_seed_group.score.half_width > difference.half_width


def compute_rmse(squared_errors, axis):
    return squared_errors.mean(axis) ** 0.5


def compute_bootstrap_half_width(statistic, *samples):
    interval = scipy.stats.bootstrap(samples, statistic, paired=True, random_state=0).confidence_interval
    return (interval.high - interval.low) / 2


@pytest.fixture
def squared_errors():
    return np.random.default_rng(0).uniform(100, 700, (2, 100))


def test_rmse_interval_matches_bootstrap(squared_errors):
    expected = compute_bootstrap_half_width(compute_rmse, squared_errors[0])
    assert make_rmse_group(squared_errors[0].tolist()).score.half_width == pytest.approx(expected, rel=0.1)


def test_rmse_difference_interval_matches_bootstrap(squared_errors):
    def compute_rmse_difference(first, second, axis):
        return compute_rmse(second, axis) - compute_rmse(first, axis)

    expected = compute_bootstrap_half_width(compute_rmse_difference, *squared_errors)
    difference = compute_score_difference(*map(make_rmse_group, squared_errors.tolist()))
    assert difference.half_width == pytest.approx(expected, rel=0.1)


def test_rmse_interval_includes_seed_variance():
    group = make_rmse_group([81] * 100, [100] * 100, [121] * 100)
    assert group.score.half_width == pytest.approx(T_QUANTILE_3_SEEDS / 3**0.5, rel=1e-3)


def test_incomplete_folds_have_no_score():
    group = make_group("a", [0.5] * 100, fold=0)
    group.data = replace(group.data, folds=2)
    assert not group.trials
    assert group.status.outcome is Outcome.NOT_MEASURED


def test_training_times_are_grouped_by_hardware():
    group = make_group("a", [0.5] * 100, [0.5] * 100, train_seconds=1.0, hardware="CPU")
    group.records[1] = replace(group.records[1], hardware="GPU", train_seconds=9.0)
    assert group.seconds_by_hardware == {"CPU": 1.0, "GPU": 9.0}


@pytest.fixture
def cifar100_mlp(digits_run):
    """The registry's MLP, with the model statistics of a real run and 20% accuracy on CIFAR-100."""
    group = make_group("mlp", [0.2] * 100, template=group_trials(digits_run.results)[0])
    group.data = replace(group.data, name="cifar100")
    group.model_stats = replace(group.model_stats, input_shape=[3, 32, 32])
    return group


def test_registry_model_is_compared_with_expected_range(cifar100_mlp):
    assert describe_expected_ranges([cifar100_mlp]) == "mlp is below its expected range of 30-40%."


def test_modified_model_has_no_expected_range(cifar100_mlp):
    cifar100_mlp.model_stats.spec.arguments["width"] = 64
    assert not describe_expected_ranges([cifar100_mlp])


def make_curve(val_losses):
    return [EpochRecord(0, val_loss, 0, 0) for val_loss in val_losses]


@pytest.mark.parametrize(
    "train_score,val_score,val_losses,expected_diagnosis",
    [
        (0.99, 0.7, [2, 1, 1.05], "overfits."),
        (0.99, 0.7, [2, 1], "was still improving"),
        (0.9, 0.9, [1, 2], "overfits: its validation loss rose after epoch 1"),
        (0.4, 0.39, [2, 1], "underfits."),
        (0.97, 0.95, [2, 1], "neither"),
    ],
)
def test_learning_curve_diagnosis(train_score, val_score, val_losses, expected_diagnosis):
    group = make_group("a", [0.5] * 100, train_score=train_score, val_score=val_score, curve=make_curve(val_losses))
    description = describe_model_fit(group)
    assert description.startswith(f"a {expected_diagnosis}")
    assert not ("overfits" in description and "more epochs" in description)


def test_chance_level_model_is_not_diagnosed_as_good_fit():
    group = make_group("a", [0.05] * 100, train_score=0.9, val_score=0.9, curve=make_curve([2, 1]))
    assert "no better than the dummy baseline" in describe_model_fit(group)
