"""Training, validation and test splits. They depend on sample content only, and keep duplicates together.

True duplicates must stay in the same split. Identical rows that arise by chance from discrete inputs are independent
samples.
"""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bench.config.specs import SplitRule, SplitStrategy
from bench.errors import BadInputError
from bench.storage.data_info import DataInfo

_FREQUENT_DUPLICATE_FRACTION = 0.02
_FREQUENT_DUPLICATE_COUNT = 10
_MAX_COLLISION_RATIO = 2
_MAX_MERGED_GROUP_FRACTION = 0.2

TRAIN, VAL, TEST = range(3)
VAL_FRACTION = 0.1
TEST_FRACTION = 0.2
MAX_INTERVAL_GROUPS = 100  # Test samples are assigned to at most this many groups for confidence intervals.
# For confidence intervals, the test rows of a time split are divided into at most TIME_BLOCK_COUNT consecutive blocks.
# A small count makes the blocks long, which reduces the correlation between adjacent blocks.
TIME_BLOCK_COUNT = 10
_MIN_SAMPLES_WITH_FOLDS = 4
_MIN_REGRESSION_SAMPLES = 10
_MIN_TEST_GROUPS = 2  # A group split requires 2 test groups to estimate the between-group variance of a metric.
# Above _MAX_STRATIFIED_GROUPS groups, GroupKFold replaces StratifiedGroupKFold, which is slow for that many groups.
# The class proportions of the folds are then approximately equal without stratification.
_MAX_STRATIFIED_GROUPS = 2000


def find_frequent_duplicates(keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows with so many duplicates that they would unbalance a held-out split.

    These rows are used only for training.
    """
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return (counts > max(_FREQUENT_DUPLICATE_FRACTION * len(keys), _FREQUENT_DUPLICATE_COUNT))[inverse]


def has_independent_duplicates(keys: np.ndarray, columns: Iterable[np.ndarray]) -> bool:
    """Return whether most rows are duplicates because `columns` allow only a few distinct rows.

    In that case new data contains the same rows too, so duplicates count as independent samples.
    """
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    if 2 * len(counts) > len(keys):
        return False
    is_not_mode = inverse != counts.argmax()
    if not is_not_mode.any() or find_frequent_duplicates(keys)[is_not_mode].mean() > 0.5:
        return True
    expected_probability = np.prod([compute_collision_probability(values) for values in columns])
    return bool(compute_collision_probability(keys) <= _MAX_COLLISION_RATIO * expected_probability)


def compute_collision_probability(values: np.ndarray) -> float:
    """Return the probability that two different elements of `values`, drawn at random, are equal."""
    _, counts = np.unique(values, return_counts=True)
    return float(counts @ (counts - 1) / max(len(values) * (len(values) - 1), 1))


def count_groups(groups: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(groups)))


def renumber_groups(groups: np.ndarray, keys: np.ndarray, merge_duplicates: bool) -> np.ndarray:
    """Renumber `groups` in the order of the content hashes in `keys`, so that group names do not affect the split."""
    if merge_duplicates:
        groups = _merge_groups_with_duplicates(groups, keys)
    order = np.lexsort((groups, keys))
    _, first_indices, inverse = np.unique(groups[order], return_index=True, return_inverse=True)
    group_ids = np.empty(len(groups), np.int64)
    group_ids[order] = first_indices.argsort().argsort()[inverse]
    return group_ids


def _merge_groups_with_duplicates(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Merge the groups that contain an identical row.

    Return `groups` unchanged if a merged group would be too large, since rows shared that widely are not true
    duplicates.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    num_groups = groups.max() + 1
    adjacency = coo_array(
        (np.ones(len(keys), bool), (groups, groups[first_indices][inverse])), (num_groups, num_groups)
    )
    merged_groups = connected_components(adjacency, directed=False)[1][groups]
    max_group_size = max(_MAX_MERGED_GROUP_FRACTION * len(keys), 2.0 * int(np.bincount(groups).max()))
    return merged_groups if np.bincount(merged_groups).max() <= max_group_size else groups


class Split(NamedTuple):
    """The row indices of the training, validation and test splits."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    @property
    def seen(self) -> np.ndarray:
        """The indices of the rows available during training: the training and validation rows."""
        return np.concatenate([self.train, self.val])


class RowMetadata(NamedTuple):
    """Per-row arrays of a dataset. The field names are the keys of rows.npz."""

    targets: np.ndarray
    keys: np.ndarray  # A hash of the inputs of each sample.
    provided_splits: np.ndarray  # The split that the dataset provides: TRAIN, VAL or TEST.
    groups: np.ndarray  # The group ID or the time rank; all zeros for a random split.

    def select_rows(self, indices: np.ndarray) -> "RowMetadata":
        return RowMetadata(*(values[indices] for values in self))


class _SplitRequest(NamedTuple):
    """The held-out splits to create from the training rows."""

    test: bool
    val: bool
    folds: int | None
    fold: int


def encode_split_names(names: Iterable[str]) -> np.ndarray:
    """Convert split names to the codes TRAIN, VAL and TEST."""
    return np.array([Split._fields.index(name) for name in names], np.int8)


def split_rows(info: DataInfo, rows: RowMetadata, folds: int | None, fold: int) -> Split:
    """Keep the splits that the dataset provides, and create the missing ones from its training rows.

    Each split is ordered by row hash, so any prefix of it is a random sample.
    """
    if folds and (rows.provided_splits != TRAIN).any():
        raise BadInputError(
            f"--folds requires a dataset without a predefined split; got --folds {folds}, but {info.name} has its own "
            f"split ({', '.join(info.given_splits)}). Omit --folds."
        )
    order = np.lexsort((rows.groups, rows.targets, rows.keys))
    if info.repeats_are_samples:
        order = np.random.RandomState(0).permutation(order)
    split_codes = rows.provided_splits[order]
    request = _SplitRequest(TEST not in split_codes, VAL not in split_codes, folds, fold)
    is_assignable = split_codes == TRAIN
    split_function = {
        SplitStrategy.RANDOM: _split_randomly,
        SplitStrategy.GROUP: _split_by_group,
        SplitStrategy.TIME: _split_by_time,
    }[info.split.kind]
    if request.test or request.val:
        split_codes[is_assignable] = split_function(info, rows.select_rows(order[is_assignable]), request)
    split = Split(train=order[split_codes == TRAIN], val=order[split_codes == VAL], test=order[split_codes == TEST])
    _validate_split(info, rows.targets, split)
    return split


def assign_interval_groups(rule: SplitRule, groups: np.ndarray, folds: int | None = None) -> np.ndarray:
    """Return a zero-based group index for each test sample, for computing confidence intervals.

    The groups are approximately independent, even when the samples are not.
    """
    if rule.is_random or not (folds or np.ptp(groups)):  # The variance is undefined for 1 group, so group by row index.
        return np.arange(len(groups)) % MAX_INTERVAL_GROUPS
    if rule.kind is SplitStrategy.TIME:
        groups = _compute_fraction_earlier(groups) * TIME_BLOCK_COUNT // 1
    return np.unique(groups, return_inverse=True)[1] % MAX_INTERVAL_GROUPS


def _split_randomly(info: DataInfo, rows: RowMetadata, request: _SplitRequest) -> np.ndarray:
    """Return a split code for each row, assigned at random and stratified by class."""
    sample_ids = np.arange(len(rows.keys)) if info.repeats_are_samples else rows.keys
    split_codes = np.full(len(sample_ids), TRAIN)
    min_count = max(request.folds, _MIN_SAMPLES_WITH_FOLDS) if request.folds else 1 + request.test + request.val
    is_frequent = find_frequent_duplicates(sample_ids)
    for label, indices in enumerate(_group_indices_by_class(info, rows.targets, np.flatnonzero(~is_frequent))):
        # Duplicates have the same rank, so that no sample is used for both training and evaluation.
        distinct, rank = np.unique(sample_ids[indices], return_inverse=True)
        count = len(distinct)
        if count < min_count and info.task.has_classes and label in rows.targets[is_frequent]:
            continue  # All rows of the class `label` keep the code TRAIN.
        _validate_sample_count(info, label, count, min_count)
        code_by_rank = np.full(count, TRAIN)
        if request.folds:  # The offset by `label` distributes the remainders of the classes across the folds.
            code_by_rank[(np.arange(count) + label) % request.folds == request.fold] = TEST
        elif request.test:
            code_by_rank[_select_evenly_spaced(count, TEST_FRACTION)] = TEST
        if request.val:
            remaining = np.flatnonzero(code_by_rank == TRAIN)
            code_by_rank[remaining[_select_evenly_spaced(len(remaining), VAL_FRACTION)]] = VAL
        split_codes[indices] = code_by_rank[rank]
    if info.builtin:  # A built-in dataset has a predefined test split, and stored runs depend on its VAL rows.
        return split_codes
    _, first_indices, inverse = np.unique(sample_ids, return_index=True, return_inverse=True)
    return split_codes[first_indices][inverse]  # Also keep duplicates with different labels in the same split.


def sort_indices_by_key(indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return `indices` in the order of `keys[indices]`. The sort is stable."""
    order = keys[indices].argsort(kind="stable")
    return indices[order]


def _group_indices_by_class(info: DataInfo, targets: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    if not info.task.has_classes:
        return [indices]
    indices = sort_indices_by_key(indices, targets)
    starts = np.searchsorted(targets[indices], np.arange(1, len(info.classes)))
    return np.split(indices, starts)


def _select_evenly_spaced(count: int, fraction: float) -> np.ndarray:
    """Return evenly spaced indices that select `fraction` of `count` elements, and at least one."""
    selected_count = max(1, round(count * fraction))
    return np.arange(selected_count) * count // selected_count


def _split_by_group(info: DataInfo, rows: RowMetadata, request: _SplitRequest) -> np.ndarray:
    """Return a split code for each row, keeping all rows of a group in the same split."""
    count = count_groups(rows.groups)
    min_count = 1 + request.val + _MIN_TEST_GROUPS * request.test
    if request.folds:
        min_count = max(request.folds, min_count)
    if count < min_count:
        raise BadInputError(
            f"{info.name} has {count} groups in {info.split.column!r}, and the split {info.split} needs {min_count} or "
            "more. Pass fewer --folds, or another --split."
        )
    split_codes = np.full(len(rows.groups), TRAIN)
    if request.test:
        n_splits = request.folds or min(round(1 / TEST_FRACTION), count // _MIN_TEST_GROUPS)
        split_codes[_select_held_out_groups(info, rows, n_splits, request.fold)] = TEST
    if request.val:
        remaining = np.flatnonzero(split_codes == TRAIN)
        split_codes[
            remaining[_select_held_out_groups(info, rows.select_rows(remaining), round(1 / VAL_FRACTION), 0)]
        ] = VAL
    return split_codes


def _select_held_out_groups(info: DataInfo, rows: RowMetadata, n_splits: int, fold_index: int) -> np.ndarray:
    """Divide the groups into `n_splits` folds, and return the row indices of the fold at `fold_index`.

    The folds are sorted by ascending size, so that a very large group is used for training.
    """
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    count = count_groups(rows.groups)
    if count < 2:
        return np.array([], int)
    n_splits = min(n_splits, count)
    splitters = [GroupKFold(n_splits)]
    if info.task.has_classes and count <= _MAX_STRATIFIED_GROUPS and np.bincount(rows.targets).max() >= n_splits:
        splitters.insert(0, StratifiedGroupKFold(n_splits))
    for splitter in splitters:
        # scikit-learn warns when a class has fewer samples than `n_splits`.
        with warnings.catch_warnings(action="ignore"):
            held_out = [test for _, test in splitter.split(rows.groups, rows.targets, rows.groups)]
        if all(map(len, held_out)):  # Stratification may leave a fold empty.
            break
    return sorted(held_out, key=len)[fold_index]


def _split_by_time(info: DataInfo, rows: RowMetadata, request: _SplitRequest) -> np.ndarray:
    """Return a split code for each row, holding out the most recent rows.

    The test rows of a fold are later than all its training rows, as in scikit-learn's TimeSeriesSplit. That class is
    not used because it splits by row count, which would separate rows with the same timestamp.
    """
    fraction_earlier = _compute_fraction_earlier(rows.groups)
    start, end = (1 - TEST_FRACTION if request.test else 1), 1.0
    if request.folds:
        start, end = (request.fold + 1) / (request.folds + 1), (request.fold + 2) / (request.folds + 1)
    split_codes = np.where(fraction_earlier < start, TRAIN, TEST)
    split_codes[fraction_earlier >= end] = -1  # Rows later than this fold's test period are unused.
    if request.test and not request.folds and TEST not in split_codes:
        split_codes[fraction_earlier == fraction_earlier.max()] = TEST
    if request.val and TRAIN in split_codes:
        latest = fraction_earlier[split_codes == TRAIN].max()
        split_codes[(split_codes == TRAIN) & (fraction_earlier >= min(start - start * VAL_FRACTION, latest))] = VAL
    return split_codes


def _compute_fraction_earlier(times: np.ndarray) -> np.ndarray:
    """Return, for each element of `times`, the fraction of the elements that are strictly earlier."""
    _, inverse, counts = np.unique(times, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts)[inverse] / len(times)


def _validate_split(info: DataInfo, targets: np.ndarray, split: Split) -> None:
    hint = "Pass more data, fewer --folds, or another --split."
    if not all(map(len, split)) or len(split.train) < 2:
        reason = "the training subset would have 1 sample" if all(map(len, split)) else "a subset would be empty"
        raise BadInputError(
            f"{info.name} is too small for the split {info.split}: {reason}. Expected at least 2 training, 1 "
            f"validation and 1 test samples; got {len(split.train):,}, {len(split.val):,} and {len(split.test):,}. "
            f"{hint}"
        )
    if info.task.has_classes and not np.ptp(targets[split.train]):
        label = targets.item(split.train[0])
        raise BadInputError(
            f"With the split {info.split}, {info.name} has only one class to train on, "
            f"{info.classes[label]!r}; expected at least 2. {hint}"
        )


def _validate_sample_count(info: DataInfo, label: int, count: int, min_count: int) -> None:
    if not info.task.has_classes:
        min_count = max(min_count, _MIN_REGRESSION_SAMPLES)
        if count < min_count:
            raise BadInputError(f"{info.name} has {count} distinct rows; at least {min_count} are needed.")
    elif count < min_count:
        raise BadInputError(
            f"{info.name}: the class {info.classes[label]!r} has {count} distinct training samples, and splitting "
            f"it needs {min_count}. Add samples, or merge or remove the class."
        )
