import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bench.analysis import stats

FIRST_SAMPLE = [1.0, 1.2, 0.9, 1.1]
SECOND_SAMPLE = [1.4, 1.9, 1.5]


def test_welch_interval_matches_scipy():
    expected = scipy.stats.ttest_ind(SECOND_SAMPLE, FIRST_SAMPLE, equal_var=False).confidence_interval()
    assert stats.compute_welch_interval(FIRST_SAMPLE, SECOND_SAMPLE)[1:] == pytest.approx(expected)


def test_wilson_interval_matches_scipy():
    expected = scipy.stats.binomtest(15, 50).proportion_ci(method="wilson")
    assert stats.compute_wilson_interval(0.3, 50)[1:] == pytest.approx(expected)


def test_margin_of_error_matches_scipy():
    expected = scipy.stats.ttest_1samp(FIRST_SAMPLE, 0).confidence_interval().high - np.mean(FIRST_SAMPLE)
    assert stats.compute_margin_of_error(FIRST_SAMPLE) == pytest.approx(expected)


def test_pooled_margin_matches_scipy():
    expected = np.ptp(scipy.stats.ttest_ind(SECOND_SAMPLE, FIRST_SAMPLE).confidence_interval()) / 2
    margin = stats.compute_pooled_margin([FIRST_SAMPLE, SECOND_SAMPLE])
    assert margin * (1 / len(FIRST_SAMPLE) + 1 / len(SECOND_SAMPLE)) ** 0.5 == pytest.approx(expected)


def test_pareto_front_excludes_dominated_points():
    assert stats.find_pareto_front([3, 1, 2, 4], [0.9, 0.5, 0.4, 0.8]) == [1, 0]


@pytest.mark.parametrize("group_count", [5, 8, 30])
@pytest.mark.parametrize("min_error", [0, 1])
def test_jackknife_interval_coverage(group_count, min_error):
    samples = np.random.default_rng(0).normal(size=(1000, group_count)) ** 2 + min_error
    intervals = [stats.compute_jackknife_interval(errors.mean(), errors) for errors in samples]
    assert 0.9 < np.mean([not interval.excludes(1 + min_error) for interval in intervals]) < 0.99


@given(st.integers(0, 30), st.integers(1, 30))
def test_sign_flip_p_value_matches_mcnemar(win_count, loss_count):
    differences = np.array([1.0] * win_count + [-1.0] * loss_count + [0.0] * 9)
    expected = scipy.stats.binomtest(win_count, win_count + loss_count).pvalue
    assert stats.compute_sign_flip_p_value(differences) == pytest.approx(expected)


def test_sign_flip_p_value_matches_exact_permutation_test():
    differences = np.array([1, 1, 2, 3, 3, -1, 2, -2, 1, 3]) / 3
    expected = scipy.stats.permutation_test((differences,), np.sum, permutation_type="samples").pvalue
    assert stats.compute_sign_flip_p_value(differences) == pytest.approx(expected, abs=0.01)
