"""Confidence intervals and hypothesis tests. The confidence level is 95% unless the caller passes another."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, stdtrit  # scipy.stats takes a second longer to import.

Z_95 = statistics.NormalDist().inv_cdf(0.975)
_SIGN_FLIP_RESAMPLES = 9999
# The maximum factor by which leaving out one group may reduce a mean error. It keeps the interval's width bounded.
_MAX_JACKKNIFE_REDUCTION = 10


class Interval(NamedTuple):
    """A point estimate with the bounds of its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def excludes(self, point: float) -> bool:
        return not self.low <= point <= self.high

    def clip(self, minimum: float, maximum: float) -> "Interval":
        return Interval(self.value, max(self.low, minimum), min(self.high, maximum))

    def invert(self) -> "Interval":
        return Interval(1 / self.value, 1 / self.high, 1 / self.low)

    def is_precise(self, max_relative_width: float) -> bool:
        """Return whether `half_width` is at most `max_relative_width` times `value`."""
        return self.half_width <= max_relative_width * self.value

    def sqrt(self) -> "Interval":
        return Interval(*map(math.sqrt, self))

    def complement(self) -> "Interval":
        return Interval(1 - self.value, 1 - self.high, 1 - self.low)

    def exp(self) -> "Interval":
        return Interval(*(math.exp(min(bound, 700)) for bound in self))


def make_symmetric_interval(value: float, *half_widths: float) -> Interval:
    """Return a symmetric interval around `value`, adding the independent `half_widths` in quadrature."""
    half_width = math.hypot(*half_widths)
    return Interval(value, value - half_width, value + half_width)


def compute_margin_of_error(values: Sequence[float], confidence: float = 0.95) -> float:
    """Return the half-width of the Student's t interval for the mean of `values`, or 0 for fewer than two values."""
    if len(values) < 2:
        return 0.0
    return (
        float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    )


def compute_pooled_margin(groups: Sequence[Sequence[float]]) -> float:
    """Return the Student's t half-width for a single value, from the pooled within-group variance of `groups`."""
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    if not degrees_of_freedom:
        return 0.0
    sum_of_squares = sum((len(group) - 1) * statistics.variance(group) for group in groups if len(group) > 1)
    return float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(sum_of_squares / degrees_of_freedom)


def compute_wilson_interval(proportion: float, sample_count: float) -> Interval:
    """Return the Wilson score interval for a `proportion` of `sample_count` samples."""
    if sample_count == math.inf:
        return make_symmetric_interval(proportion)
    center = (proportion + Z_95**2 / (2 * sample_count)) / (1 + Z_95**2 / sample_count)
    half_width = (
        Z_95
        * math.sqrt(proportion * (1 - proportion) / sample_count + Z_95**2 / (4 * sample_count**2))
        / (1 + Z_95**2 / sample_count)
    )
    return Interval(
        proportion, min(max(center - half_width, 0.0), proportion), max(min(center + half_width, 1.0), proportion)
    )


def compute_effective_sample_size(proportion: float, group_means: Sequence[float]) -> float:
    """Return the effective sample size of a `proportion` estimated from `group_means` (Korn and Graubard).

    This is the number of independent samples that would give the same precision.
    """
    half_width = compute_margin_of_error(group_means)
    if not 0 < proportion < 1 or len(group_means) < 2:
        return len(group_means)
    return proportion * (1 - proportion) * (Z_95 / half_width) ** 2 if half_width else math.inf


def compute_jackknife_interval(value: float, group_errors: np.ndarray) -> Interval:
    """Return a log-scale jackknife interval for `value`, the mean of positive, skewed errors from few groups.

    A small sample of groups often contains no high-error group, which makes the upper bound too low. The upper bound
    therefore allows for one more group with twice the largest error in `group_errors`. In simulations, this raises the
    coverage from 88-93% to 93-98%.
    """
    group_count = len(group_errors)
    if value <= 0 or group_count < 2:
        return make_symmetric_interval(value)
    inflated_mean = (group_count * value + 2 * max(group_errors.max(), value)) / (group_count + 1)
    leave_one_out_means = (group_count * value - group_errors) / (group_count - 1)
    log_means = np.log(leave_one_out_means.clip(min=value / _MAX_JACKKNIFE_REDUCTION))
    factor = math.exp(compute_margin_of_error(log_means.tolist()) * (group_count - 1))
    return Interval(value, value / factor, inflated_mean * factor)


def widen_interval(interval: Interval, half_width: float) -> Interval:
    """Return `interval` with an independent `half_width` added in quadrature on each side."""
    value, low, high = interval
    return Interval(value, value - math.hypot(value - low, half_width), value + math.hypot(high - value, half_width))


def compute_independent_difference(first: Interval, second: Interval) -> Interval:
    """Return the interval for `first - second`, assuming that the two are independent."""
    return make_symmetric_interval(first.value - second.value, first.half_width, second.half_width)


def compute_geometric_mean_interval(values: Sequence[float], confidence: float = 0.95) -> Interval:
    log_values = [math.log(value) for value in values]
    return make_symmetric_interval(statistics.fmean(log_values), compute_margin_of_error(log_values, confidence)).exp()


def compute_welch_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Return Welch's interval for `mean(second) - mean(first)`, for independent samples of at least two values."""
    components = [(statistics.variance(values) / len(values), len(values) - 1) for values in (first, second)]
    variance = sum(mean_variance for mean_variance, _ in components)
    mean_difference = statistics.fmean(second) - statistics.fmean(first)
    if variance < 1e-100:
        return make_symmetric_interval(mean_difference, 0.0)
    degrees_of_freedom = variance**2 / sum(mean_variance**2 / degrees for mean_variance, degrees in components)
    return make_symmetric_interval(mean_difference, float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance))


def compute_ratio_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Return the interval for the ratio `second / first` of geometric means, for independent positive samples."""
    return compute_welch_interval([math.log(value) for value in first], [math.log(value) for value in second]).exp()


def compute_sign_flip_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of the exact sign-flip test that paired `differences` are symmetric about zero.

    If all nonzero differences have the same magnitude, this is McNemar's test. Otherwise the signs are sampled at
    random, which preserves the significance level.
    """
    magnitudes, counts = np.unique(np.abs(differences[differences != 0]).round(12), return_counts=True)
    if len(magnitudes) <= 1:
        minority_count = min((differences > 0).sum(), (differences < 0).sum())
        return min(2 * float(bdtr(minority_count, counts.sum(), 0.5)), 1.0)
    positive_counts = np.random.default_rng(0).binomial(counts, 0.5, (_SIGN_FLIP_RESAMPLES, len(counts)))
    extreme_mask = np.abs((2 * positive_counts - counts) @ magnitudes) >= abs(differences.sum()) * (1 - 1e-9)
    return (1 + int(extreme_mask.sum())) / (1 + _SIGN_FLIP_RESAMPLES)


def compute_balanced_accuracy_interval(correct_counts: Sequence[float], class_sizes: Sequence[int]) -> Interval:
    """Return the interval for the mean recall over the classes that have samples."""
    recalls = [
        compute_wilson_interval(correct_count / class_size, class_size)
        for correct_count, class_size in zip(correct_counts, class_sizes, strict=True)
        if class_size
    ]
    mean = sum(recall.value for recall in recalls) / len(recalls)
    return make_symmetric_interval(mean, *(recall.half_width / len(recalls) for recall in recalls)).clip(0, 1)


def find_pareto_front(costs: Sequence[float], scores: Sequence[float]) -> list[int]:
    """Return the indices of the Pareto-optimal points (low `costs`, high `scores`), sorted by increasing cost."""
    front: list[int] = []
    for index in sorted(range(len(costs)), key=lambda i: (costs[i], -scores[i])):
        if not front or scores[index] > scores[front[-1]]:
            front.append(index)
    return front
