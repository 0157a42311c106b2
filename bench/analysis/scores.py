"""Aggregate trials into scores with confidence intervals."""

import base64
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bench.analysis import stats
from bench.analysis.labels import GROUP_LABEL_KEY, TUNED_GROUP_LABEL, format_model_label, serialize_overrides
from bench.analysis.stats import Interval
from bench.analysis.throughput import Timing
from bench.config.specs import Overrides
from bench.storage.data_info import DataInfo
from bench.storage.records import ModelStats, Results, Score, ScoreDetails, TrialRecord, TrialResult
from bench.storage.status import OK, Outcome, Status
from bench.tasks import ACCURACY, BALANCED_ACCURACY, Metric

DUMMY_BASELINE_NAME = "dummy baseline"
_EXPECTED_ACCURACY_IMAGE_SIZE = [32, 32]


@dataclass(eq=False)
class TrialGroup:
    """The trials of one model with one set of overrides, across all seeds and folds."""

    model: str
    overrides: Overrides
    data: DataInfo
    model_stats: ModelStats | None
    records: list[TrialRecord]
    run: str = ""  # Identifies the run in a report of several runs.

    @property
    def label(self) -> str:
        return format_model_label(self.model_stats.label if self.model_stats else self.model, self.overrides, self.run)

    @property
    def name(self) -> str:
        """The label without swept overrides, for views that show only one configuration per model."""
        is_study_group = GROUP_LABEL_KEY in self.overrides and not self.is_tuned
        return self.label if is_study_group else replace(self, overrides={}).label

    def filter_timings(self, timings: list[Timing]) -> list[Timing]:
        """Return the elements of `timings` that match this group's model instance and overrides."""
        model_id = self.model_stats.name if self.model_stats else None
        model_timings = [timing for timing in timings if (timing.run, timing.benchmark.network) == (self.run, model_id)]
        return [timing for timing in model_timings if timing.benchmark.setting.items() <= self.overrides.items()]

    @property
    def is_evaluation_only(self) -> bool:
        """Whether pretrained weights were evaluated without training."""
        recipe = self.records[0].recipe
        return recipe is not None and not recipe.epochs

    @property
    def is_tuned(self) -> bool:
        """Whether a hyperparameter search selected the recipe."""
        return self.overrides == {GROUP_LABEL_KEY: TUNED_GROUP_LABEL}

    @property
    def is_network(self) -> bool:
        return self.records[0].is_network

    @property
    def metric(self) -> Metric:
        return self.data.metric

    @property
    def sign(self) -> int:
        return self.metric.sign

    @cached_property
    def records_by_seed(self) -> list[list[TrialResult]]:
        """The fold records of each seed, excluding the seeds for which any fold has no score."""
        records_by_seed = defaultdict(list)
        for record in sorted(self.records, key=lambda record: (record.seed, record.fold or 0)):
            if isinstance(record, TrialResult):
                records_by_seed[record.seed].append(record)
        return [folds for folds in records_by_seed.values() if len(folds) == (self.data.folds or 1)]

    @cached_property
    def trials(self) -> list[TrialResult]:
        """The records of the seeds for which every fold has a score."""
        return [record for folds in self.records_by_seed for record in folds]

    @property
    def status(self) -> Status:
        failures = [record.status for record in self.records if not record.status.ok]
        if not failures:
            return OK if self.trials else Status(Outcome.NOT_MEASURED, "not all folds have finished")
        if len(self.records) == 1:
            return failures[0]
        return Status(
            failures[0].outcome, f"{failures[0].reason} ({len(failures)} of {len(self.records)} trials failed)"
        )

    def list_fallbacks(self) -> list[str]:
        """Return the failure of the optimized mode for each trial that fell back to eager fp32."""
        return [record.fallback for record in self.records if isinstance(record, TrialResult) and record.fallback]

    @property
    def val_score(self) -> float | None:
        """The mean validation score, or None if the group has no score or any of its trials was not validated."""
        scores = [record.val_score for record in self.trials if record.val_score is not None]
        return statistics.fmean(scores) if scores and len(scores) == len(self.trials) else None

    @property
    def val_ranking_key(self) -> float:
        """A sort key that increases as `val_score` improves. It is lowest for a group without that score."""
        return -math.inf if self.val_score is None else self.sign * self.val_score

    @property
    def train_score(self) -> float:
        return statistics.fmean(record.train_score for record in self.trials)

    def compute_seed_means(self, get_value: Callable[[TrialResult], Any]) -> list[float]:
        """Return the mean of `get_value` over the folds of each seed. It must return a number for every trial."""
        return [statistics.fmean(map(get_value, folds)) for folds in self.records_by_seed]

    @cached_property
    def seed_scores(self) -> list[float]:
        return self.compute_seed_means(lambda record: record.test_score)

    @property
    def fold_scores(self) -> list[float]:
        by_fold = zip(*self.records_by_seed, strict=True)
        return [statistics.fmean(record.test_score for record in fold_records) for fold_records in by_fold]

    @property
    def test_sample_count(self) -> int:
        return sum(record.test.samples for record in self.records_by_seed[0])

    @cached_property
    def sample_group_means(self) -> np.ndarray:
        """The mean metric value in each group of test samples, averaged over the seeds."""
        by_seed = [np.concatenate([record.test.group_means for record in folds]) for folds in self.records_by_seed]
        return np.mean(by_seed, 0)

    @cached_property
    def correct_fractions(self) -> np.ndarray | None:
        """For each test sample, the fraction of seeds that classified it correctly.

        If this is None, `sample_group_means` is used instead.
        """
        are_independent = self.metric == ACCURACY and self.data.split.is_random
        if not (are_independent and all(record.test.hits for record in self.trials)):
            return None
        return np.mean(
            [np.concatenate([_decode_correct_mask(record.test) for record in folds]) for folds in self.records_by_seed],
            0,
        )

    @cached_property
    def score(self) -> Interval:
        """The test score, with an interval that covers test sampling and, with several seeds, seed variance."""
        interval = stats.widen_interval(
            _compute_sampling_interval(self, statistics.fmean(self.seed_scores)),
            stats.compute_margin_of_error(self.seed_scores),
        )
        return interval.clip(self.metric.min_value, self.metric.max_value)

    @cached_property
    def effective_sample_ratio(self) -> float:
        """The effective sample size for accuracy divided by the sample count. It is below 1 for grouped samples."""
        accuracy_group = None if self.data.split.is_random else self.convert_to_metric(ACCURACY)
        if accuracy_group is None:
            return 1.0
        effective_size = stats.compute_effective_sample_size(
            statistics.fmean(accuracy_group.seed_scores), accuracy_group.sample_group_means.tolist()
        )
        return min(effective_size / self.test_sample_count, 1.0)

    def convert_to_metric(self, metric: Metric) -> "TrialGroup | None":
        """Return this group with its test scores in `metric`, or None if the run did not store that metric."""
        if metric == self.metric:
            return self
        if not all(metric.name in record.test.others for record in self.trials):
            return None
        records: list[TrialRecord] = [
            _replace_test_score(record, record.test.others[metric.name]) for record in self.trials
        ]
        return replace(self, data=replace(self.data, chosen_metric=metric.name), records=records)

    @cached_property
    def dummy_baseline(self) -> "TrialGroup | None":
        """The dummy baseline: the best constant prediction, evaluated on the same test samples."""
        if not (self.trials and all(record.test.dummy_scores for record in self.records_by_seed[0])):
            return None
        records: list[TrialRecord] = []
        for record in self.records_by_seed[0]:
            scores = record.test.dummy_scores
            dummy_details = ScoreDetails(record.test.samples, [], 0, others=scores)
            records.append(
                _replace_test_score(replace(record, test=dummy_details, network=""), scores[self.metric.name])
            )
        return TrialGroup(DUMMY_BASELINE_NAME, {}, self.data, None, records, self.run)

    @cached_property
    def class_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of correct test samples (averaged over seeds) and the total number, for each class."""
        correct = np.sum([record.test.class_right or [] for record in self.trials], 0)
        total = np.sum([record.test.class_samples or [] for record in self.trials], 0)
        return correct / len(self.records_by_seed), total // len(self.records_by_seed)

    @property
    def seconds_by_hardware(self) -> dict[str, float]:
        """The mean training time per trial, keyed by hardware. Times from different hardware are never pooled."""
        by_hardware = defaultdict(list)
        for record in self.trials:
            by_hardware[record.hardware].append(record.train_seconds)
        return {hardware: statistics.fmean(values) for hardware, values in by_hardware.items()}

    @property
    def total_seconds_by_hardware(self) -> dict[str, float]:
        """The mean training time for all folds of one seed, keyed by hardware."""
        return {hardware: (self.data.folds or 1) * seconds for hardware, seconds in self.seconds_by_hardware.items()}

    @property
    def expected_accuracy_range(self) -> tuple[float, float] | None:
        """The expected accuracy range, if this is an unmodified registry model on the dataset that the range is for."""
        if not (self.model_stats and self.data.builtin and self.metric == ACCURACY):
            return None
        is_unchanged = (
            not self.model_stats.arguments
            and not self.model_stats.is_pretrained
            and self.model_stats.input_shape[1:] == _EXPECTED_ACCURACY_IMAGE_SIZE
        )
        return self.model_stats.bands.get(self.data.name) if is_unchanged else None


def _compute_sampling_interval(group: TrialGroup, mean: float) -> Interval:
    """Return the interval around `mean` that covers only the sampling of the test split."""
    metric = group.metric
    if metric == ACCURACY:
        return stats.compute_wilson_interval(mean, group.test_sample_count * group.effective_sample_ratio)
    if metric.higher_is_better and metric.min_value == 0:
        return _compute_fraction_interval(group, mean)
    if group.data.split.is_random:
        sampling_margin = stats.compute_margin_of_error(group.sample_group_means.tolist())
        # The relative error of a square root is half the relative error of its argument.
        return stats.make_symmetric_interval(
            mean, sampling_margin / (2 * mean or 1) if metric.is_root else sampling_margin
        )
    if metric.is_root:
        mean_squared_score = statistics.fmean(group.compute_seed_means(lambda record: record.test_score**2))
        return stats.compute_jackknife_interval(
            mean**2, group.sample_group_means * mean**2 / (mean_squared_score or 1)
        ).sqrt()
    if metric.higher_is_better:
        return stats.compute_jackknife_interval(1 - mean, 1 - group.sample_group_means).complement()
    return stats.compute_jackknife_interval(mean, group.sample_group_means)


def _compute_fraction_interval(group: TrialGroup, mean: float) -> Interval:
    effective_size = stats.compute_effective_sample_size(mean, group.sample_group_means.tolist())
    if group.trials[0].test.class_samples is None:
        return stats.compute_wilson_interval(mean, effective_size)
    correct, total = group.class_counts
    # The sample variance underestimates the uncertainty of a very small class, so use per-class intervals.
    if group.metric == BALANCED_ACCURACY and group.data.split.is_random:
        return stats.make_symmetric_interval(
            mean, stats.compute_balanced_accuracy_interval(correct.tolist(), total.tolist()).half_width
        )
    return stats.compute_wilson_interval(
        mean, effective_size if mean < 1 else min(effective_size, total[total > 0].min())
    )


def compute_val_interval(group: TrialGroup) -> Interval:
    """Return the validation score of `group`, with an interval that covers only the sampling of that split."""
    assert group.val_score is not None
    if group.metric.higher_is_better and group.metric.min_value == 0:
        return stats.compute_wilson_interval(group.val_score, _count_val_samples(group.data))
    return stats.make_symmetric_interval(group.val_score, stats.Z_95 * _compute_val_standard_error(group))


def _compute_val_standard_error(group: TrialGroup) -> float:
    """Estimate the standard error of the validation score of `group` from the size of the validation split."""
    score = group.val_score
    assert score is not None
    if not group.metric.higher_is_better:
        variance = score**2 / 2
    else:
        variance = score * (1 - score) if group.metric.min_value == 0 else 2 * (1 - score) ** 2
    return (variance / _count_val_samples(group.data)) ** 0.5


def _count_val_samples(data: DataInfo) -> int:
    return (data.group_counts or data.counts)["val"] * (data.folds or 1)


def _decode_correct_mask(test_details: ScoreDetails) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(test_details.hits or ""), np.uint8), count=test_details.samples)


def _replace_test_score(record: TrialResult, score: Score) -> TrialResult:
    """Return `record` with another test `score`, for which no validation or training score was measured."""
    test_details = replace(record.test, group_means=score.group_means)
    return replace(record, test_score=score.value, val_score=None, train_score=math.nan, test=test_details)


def group_trials(results: Results, run_name: str = "") -> list[TrialGroup]:
    groups: dict[tuple[str, str, str], TrialGroup] = {}
    for record in results.trials.values():
        key = (record.dataset, record.model, serialize_overrides(dict(sorted(record.setting.items()))))
        if key not in groups:
            data = results.datasets[record.dataset]
            groups[key] = TrialGroup(
                record.model, record.setting, data, results.sizes.get(record.network), [], run_name
            )
        groups[key].records.append(record)
    return list(groups.values())


def select_best_groups(groups: list[TrialGroup]) -> list[TrialGroup]:
    """Return each model's best group by validation score. A group with a failed seed ranks last.

    A search result was selected on the validation split, so it must exceed the default recipe by one standard error.
    """

    def get_ranking_key(group: TrialGroup) -> tuple[bool, bool, float]:
        selection_penalty = _compute_val_standard_error(group) if group.is_tuned and group.trials else 0.0
        return bool(group.trials), group.status.ok, group.val_ranking_key - selection_penalty

    groups_by_model = defaultdict(list)
    for group in groups:
        groups_by_model[group.run, group.data.name, group.model].append(group)
    return [max(model_groups, key=get_ranking_key) for model_groups in groups_by_model.values()]


def rank_by_test_score(groups: list[TrialGroup]) -> list[TrialGroup]:
    """Return the scored `groups` sorted by test score, best first."""
    return sorted(groups, key=lambda group: -group.sign * group.score.value)


def convert_to_primary_metric(groups: list[TrialGroup]) -> list[TrialGroup]:
    """Return `groups` rescored in the primary metric, or unchanged if any of them lacks that metric.

    All `groups` must be scored on the same test samples.
    """
    rescored = [
        rescored_group for group in groups if (rescored_group := group.convert_to_metric(group.data.primary_metric))
    ]
    return rescored if len(rescored) == len(groups) else groups


def has_same_test_set(first: TrialGroup, second: TrialGroup) -> bool:
    return first.data.test_split_key == second.data.test_split_key


def compute_score_difference(first: TrialGroup, second: TrialGroup) -> Interval:
    """Return the interval for the score of `second` minus the score of `first`.

    The comparison is paired on the test samples, and includes seed variance if there are several seeds. The interval
    includes zero unless the exact paired test rejects a difference of zero.
    """
    if first.correct_fractions is not None and second.correct_fractions is not None:
        paired_differences = second.correct_fractions - first.correct_fractions
    else:
        paired_differences = second.sample_group_means - first.sample_group_means
    sampling_margin = stats.compute_margin_of_error(paired_differences.tolist())
    if first.metric.is_root:
        sampling_margin /= (first.score.value + second.score.value) or 1
    if len(first.records_by_seed) > 1 and len(second.records_by_seed) > 1:
        seed_margin = stats.compute_welch_interval(first.seed_scores, second.seed_scores).half_width
    else:
        seed_margin = max(
            stats.compute_margin_of_error(first.seed_scores), stats.compute_margin_of_error(second.seed_scores)
        )
    metric_range = first.metric.max_value - first.metric.min_value
    interval = stats.make_symmetric_interval(second.score.value - first.score.value, sampling_margin, seed_margin).clip(
        -metric_range, metric_range
    )
    if interval.excludes(0) and stats.compute_sign_flip_p_value(paired_differences) > 0.05:
        return Interval(interval.value, min(interval.low, 0.0), max(interval.high, 0.0))
    return interval


def is_significantly_better(first: TrialGroup, second: TrialGroup) -> bool:
    """Return whether `first` scores significantly better than `second`."""
    interval = compute_score_difference(second, first)
    return interval.excludes(0) and first.sign * interval.value > 0


def is_underpowered(first: TrialGroup, second: TrialGroup) -> bool:
    """Return whether the difference exceeds its margin, but there are too few samples for the exact test."""
    interval = compute_score_difference(first, second)
    return interval.value != 0 and 0 in (interval.low, interval.high)
