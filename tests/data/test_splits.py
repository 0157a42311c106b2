"""Property tests of random, group and time splits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import BadInputError
from bench.config.specs import SplitRule
from bench.data.splits import TIME_BLOCK_COUNT, RowMetadata, assign_interval_groups, split_rows
from bench.storage.data_info import DataInfo, DatasetType
from bench.tasks import CLASSIFICATION, REGRESSION
from datafiles import CLASSES

GROUP_SIZES = st.lists(st.integers(5, 30), min_size=12, max_size=40)
# Each of two time folds tests a third of the rows, so every period must be smaller than that.
PERIOD_SIZES = GROUP_SIZES.filter(lambda sizes: 3 * max(sizes) < sum(sizes))
TIME_SPLIT_CASES = st.tuples(GROUP_SIZES, st.none()) | st.tuples(PERIOD_SIZES, st.just(2))
SEEDS = st.integers(0, 99)
FOLD_COUNTS = st.integers(2, 5)


def make_row_metadata(targets, keys, groups=None):
    zeros = np.zeros(len(keys), int)
    return RowMetadata(targets, keys, zeros, zeros if groups is None else groups)


def make_grouped_rows(group_sizes, seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    return make_row_metadata(rng.integers(3, size=len(groups)), rng.permutation(len(groups)), groups)


def compute_splits(rows, rule="random", task=CLASSIFICATION, fold_count=None):
    """Return one split of `rows` per fold, or a single split if `fold_count` is None."""
    classes = CLASSES if task.has_classes else []
    info = DataInfo("table", DatasetType.TABLE, task, [], 3, classes=classes, split=SplitRule.parse(rule))
    return [split_rows(info, rows, fold_count, fold) for fold in range(fold_count or 1)]


@st.composite
def generate_duplicated_keys(draw):
    """Draw row keys that each occur 1 to 4 times. The class of a row is its key modulo 3."""
    rng = np.random.default_rng(draw(SEEDS))
    class_sizes = draw(st.tuples(*[st.integers(6, 100)] * 3).filter(lambda sizes: sum(sizes) >= 40))
    keys = np.concatenate([3 * rng.choice(401, size, replace=False) + label for label, size in enumerate(class_sizes)])
    return np.tile(rng.permutation(keys), draw(st.integers(1, 4)))


def split_keys(keys, fold_count):
    """Return the training, validation and test keys of each fold."""
    splits = compute_splits(make_row_metadata(keys % 3, keys), fold_count=fold_count)
    return [[keys[indices].tolist() for indices in split] for split in splits]


@given(generate_duplicated_keys(), FOLD_COUNTS)
def test_random_folds_test_each_row_once(keys, fold_count):
    assert sorted(key for _, _, test_keys in split_keys(keys, fold_count) for key in test_keys) == sorted(keys)


@given(generate_duplicated_keys(), FOLD_COUNTS)
def test_random_split_partitions_rows_by_key(keys, fold_count):
    for split in [*split_keys(keys, fold_count), *split_keys(keys, None)]:
        assert sum(map(len, split)) == len(keys)
        assert sum(len(set(subset)) for subset in split) == len(set(keys))


@given(generate_duplicated_keys(), FOLD_COUNTS)
def test_random_split_is_stratified(keys, fold_count):
    for split in [*split_keys(keys, fold_count), *split_keys(keys, None)]:
        assert all({key % 3 for key in subset} == {0, 1, 2} for subset in split)


@given(generate_duplicated_keys(), FOLD_COUNTS, SEEDS)
def test_random_split_ignores_row_order(keys, fold_count, seed):
    assert split_keys(np.random.default_rng(seed).permutation(keys), fold_count) == split_keys(keys, fold_count)


def test_duplicates_with_different_labels_stay_in_one_split():
    keys = np.arange(600) // 2
    (split,) = compute_splits(make_row_metadata(np.random.default_rng(0).integers(3, size=600), keys))
    assert sum(len(set(keys[indices])) for indices in split) == 300


@pytest.mark.integration
@given(GROUP_SIZES, SEEDS, st.sampled_from([None, 2, 5]), st.sampled_from([CLASSIFICATION, REGRESSION]))
def test_group_split_partitions_rows_by_group(group_sizes, seed, fold_count, task):
    rows = make_grouped_rows(group_sizes, seed)
    for split in compute_splits(rows, "group:g", task, fold_count):
        assert sum(map(len, split)) == len(rows.keys)
        assert sum(len(set(rows.groups[indices])) for indices in split) == len(group_sizes)


@pytest.mark.integration
@given(GROUP_SIZES, SEEDS, st.sampled_from([2, 5]), st.sampled_from([CLASSIFICATION, REGRESSION]))
def test_group_folds_test_each_row_once(group_sizes, seed, fold_count, task):
    splits = compute_splits(make_grouped_rows(group_sizes, seed), "group:g", task, fold_count)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(sum(group_sizes)))


def test_dominant_group_is_in_training_split():
    rows = make_grouped_rows([1000] + [10] * 20, 0)
    (split,) = compute_splits(rows, "group:g", REGRESSION)
    assert 0 in rows.groups[split.train]


@given(TIME_SPLIT_CASES, SEEDS)
def test_time_split_is_chronological(split_case, seed):
    group_sizes, fold_count = split_case
    rows = make_grouped_rows(group_sizes, seed)
    for train, val, test in compute_splits(rows, "time:t", REGRESSION, fold_count):
        assert rows.groups[train].max() < rows.groups[val].min()
        assert rows.groups[val].max() < rows.groups[test].min()


@given(TIME_SPLIT_CASES, SEEDS)
def test_last_time_fold_uses_all_rows(split_case, seed):
    group_sizes, fold_count = split_case
    splits = compute_splits(make_grouped_rows(group_sizes, seed), "time:t", REGRESSION, fold_count)
    assert sum(map(len, splits[-1])) == sum(group_sizes)


@given(PERIOD_SIZES, SEEDS)
def test_time_folds_have_disjoint_test_rows(group_sizes, seed):
    first_split, second_split = compute_splits(make_grouped_rows(group_sizes, seed), "time:t", REGRESSION, 2)
    test_indices = np.concatenate([first_split.test, second_split.test])
    assert len(set(test_indices)) == len(test_indices)


def test_time_fold_without_test_rows_is_rejected():
    with pytest.raises(BadInputError, match="a subset would be empty"):
        compute_splits(make_grouped_rows([5] * 11 + [28], 0), "time:t", REGRESSION, 2)


@pytest.mark.parametrize("rule,expected_count", [("random", 100), ("group:g", 50), ("time:t", TIME_BLOCK_COUNT)])
def test_interval_groups_follow_split_rule(rule, expected_count):
    row_groups = np.arange(1000) // 20
    interval_groups = assign_interval_groups(SplitRule.parse(rule), row_groups)
    assert set(interval_groups) == set(range(expected_count))
    preserves_row_groups = len(set(zip(row_groups, interval_groups, strict=True))) == 50
    assert preserves_row_groups == (rule != "random")
