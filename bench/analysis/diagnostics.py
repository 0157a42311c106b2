"""Diagnostics of a trained model: secondary accuracies, calibration, confusions and learning curves."""

import statistics
from collections import defaultdict
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.analysis import stats
from bench.analysis.scores import TrialGroup, convert_to_primary_metric
from bench.analysis.stats import Interval
from bench.storage.records import EpochRecord, Perturbation
from bench.storage.run_directory import get_predictions_path, read_arrays
from bench.tasks import BALANCED_ACCURACY, find_calibration_bins

_MAX_CONFUSION_EXAMPLES = 4

_MAX_LOSS_RATIO = 1.1
_OVERFIT_GAP = 0.10
_UNDERFIT_GAP = 0.05
_UNDERFIT_ACCURACY = 0.8
_OVERFIT_RATIO = 1.5
_UNDERFIT_RATIO = 1.15


def compute_top5_accuracy(group: TrialGroup) -> Interval | None:
    if group.trials[0].test.top5 is None:
        return None
    seed_values = group.compute_seed_means(lambda record: record.test.top5)
    return _compute_accuracy_interval(group, seed_values, group.test_sample_count)


def compute_perturbed_accuracy(group: TrialGroup, perturbation: Perturbation) -> Interval:
    seed_values = group.compute_seed_means(lambda record: (record.test.perturbed_scores or {})[perturbation])
    sample_count = sum(filter(None, (record.test.perturbed_samples for record in group.records_by_seed[0])))
    return _compute_accuracy_interval(group, seed_values, sample_count)


def _compute_accuracy_interval(group: TrialGroup, seed_values: list[float], sample_count: int) -> Interval:
    effective_size = sample_count * group.effective_sample_ratio
    sampling_interval = stats.compute_wilson_interval(statistics.fmean(seed_values), effective_size)
    return stats.widen_interval(sampling_interval, stats.compute_margin_of_error(seed_values)).clip(0, 1)


def compute_class_accuracy(group: TrialGroup, labels: list[int]) -> Interval:
    """Return the accuracy of `group` on the test samples whose true class is one of `labels`."""
    correct, total = (counts[labels].sum() for counts in group.class_counts)
    return stats.compute_wilson_interval(correct / total, total * group.effective_sample_ratio)


def compute_balanced_accuracy(group: TrialGroup) -> Interval:
    if rescored_group := group.convert_to_metric(BALANCED_ACCURACY):
        return rescored_group.score
    correct, total = group.class_counts
    return stats.compute_balanced_accuracy_interval(correct.tolist(), total.tolist())


class CalibrationBin(NamedTuple):
    sample_count: int
    confidence: float
    accuracy: float


def compute_calibration_bins(group: TrialGroup) -> list[CalibrationBin]:
    """Return the calibration bins pooled over all trials of `group`, sorted by increasing confidence."""
    bins_by_index = defaultdict(list)
    for record in group.trials:
        for stored_bin in map(CalibrationBin._make, record.test.calibration or []):
            bins_by_index[int(find_calibration_bins(stored_bin.confidence))].append(stored_bin)
    return [_merge_calibration_bins(bins_by_index[index]) for index in sorted(bins_by_index)]


def _merge_calibration_bins(bins: list[CalibrationBin]) -> CalibrationBin:
    sample_count = sum(item.sample_count for item in bins)
    confidence = sum(item.sample_count * item.confidence for item in bins) / sample_count
    accuracy = sum(item.sample_count * item.accuracy for item in bins) / sample_count
    return CalibrationBin(sample_count, confidence, accuracy)


def compute_expected_calibration_error(bins: list[CalibrationBin]) -> float:
    weighted_error = sum(item.sample_count * abs(item.confidence - item.accuracy) for item in bins)
    return weighted_error / sum(item.sample_count for item in bins)


class Confusion(NamedTuple):
    true_label: int
    predicted_label: int
    error_count: int
    class_size: int  # The number of test samples in the true class.


def list_confusions(group: TrialGroup) -> list[Confusion]:
    """Return the misclassifications in the first trial of `group`, most frequent first."""
    test_details = group.trials[0].test
    class_sizes = test_details.class_samples or []
    return [
        Confusion(true_label, predicted_label, error_count, class_sizes[true_label])
        for true_label, predicted_label, error_count in test_details.confusions or []
    ]


def find_confusion_examples(
    group: TrialGroup, run_directory: Path, allowed_rows: np.ndarray | None = None
) -> dict[Confusion, list[int]]:
    """Return up to `_MAX_CONFUSION_EXAMPLES` row indices per confusion, from `allowed_rows` unless that is None."""
    predictions = read_arrays(get_predictions_path(run_directory, group.trials[0].name))
    if not predictions:
        return {}
    allowed_mask = True if allowed_rows is None else np.isin(predictions["row"], allowed_rows)
    examples = {}
    for confusion in list_confusions(group):
        confusion_mask = (predictions["target"] == confusion.true_label) & (
            predictions["predicted"] == confusion.predicted_label
        )
        examples[confusion] = predictions["row"][confusion_mask & allowed_mask][:_MAX_CONFUSION_EXAMPLES].tolist()
    return examples


class FitDiagnosis(Enum):
    VAL_LOSS_INCREASED = auto()  # The final validation loss exceeds `_MAX_LOSS_RATIO` times its minimum.
    OVERFITS = auto()
    IMPROVING = auto()  # There is a generalization gap, but the validation loss is lowest in the last epoch.
    UNDERFITS = auto()
    NO_BETTER_THAN_DUMMY = auto()  # The model is no better than a constant prediction.
    GOOD_FIT = auto()


def compute_mean_curve(group: TrialGroup) -> list[EpochRecord]:
    return [
        EpochRecord(
            train_loss=statistics.fmean(epoch.train_loss for epoch in epochs),
            val_loss=statistics.fmean(epoch.val_loss for epoch in epochs),
            val_score=statistics.fmean(epoch.val_score for epoch in epochs),
            seconds=statistics.fmean(epoch.seconds for epoch in epochs),
        )
        for epochs in zip(*(record.curve for record in group.trials), strict=True)
    ]


def classify_fit(group: TrialGroup) -> FitDiagnosis:
    losses = [epoch.val_loss for epoch in compute_mean_curve(group)]
    if losses[-1] > _MAX_LOSS_RATIO * min(losses):
        return FitDiagnosis.VAL_LOSS_INCREASED
    train_score, val_score = group.train_score, group.val_score
    assert val_score is not None
    if group.metric.higher_is_better:
        overfits = train_score - val_score > _OVERFIT_GAP
        underfits = train_score - val_score < _UNDERFIT_GAP and train_score < _UNDERFIT_ACCURACY
    else:
        dummy_score = (
            group.dummy_baseline.score.value
            if group.dummy_baseline
            else statistics.pstdev(group.trials[0].test.true or [])
        )
        overfits = val_score > _OVERFIT_RATIO * train_score
        underfits = val_score < _UNDERFIT_RATIO * train_score and train_score > dummy_score / 2
    if overfits:
        return FitDiagnosis.IMPROVING if losses[-1] == min(losses) else FitDiagnosis.OVERFITS
    if underfits:
        return FitDiagnosis.UNDERFITS
    (primary_metric_group,) = convert_to_primary_metric([group])
    is_no_better_than_dummy = (
        primary_metric_group.dummy_baseline
        and primary_metric_group.sign
        * (primary_metric_group.score.value - primary_metric_group.dummy_baseline.score.value)
        <= 0
    )
    return FitDiagnosis.NO_BETTER_THAN_DUMMY if is_no_better_than_dummy else FitDiagnosis.GOOD_FIT
