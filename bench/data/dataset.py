"""A decoded dataset: a cache directory of arrays that every worker memory-maps."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from bench.config.specs import SplitStrategy, compute_digest
from bench.data.splits import (
    TEST,
    TRAIN,
    VAL,
    RowMetadata,
    Split,
    count_groups,
    find_frequent_duplicates,
    renumber_groups,
    sort_indices_by_key,
    split_rows,
)
from bench.errors import BadInputError, format_truncated_list
from bench.storage.checkpoints import compute_membership_mask
from bench.storage.data_info import DataInfo
from bench.storage.serialization import from_json, to_dict, to_json
from bench.tasks import METRICS

if TYPE_CHECKING:
    import pandas as pd


_MIN_TEST_SAMPLES = 2

INPUTS_FILENAME = "inputs.npy"
TABLE_FILENAME = "table.parquet"
ROWS_FILENAME = "rows.npz"
INFO_FILENAME = "info.json"
# The training split is imbalanced if its largest class has over _MAX_BALANCED_RATIO times the samples of its smallest.
_MAX_BALANCED_RATIO = 1.5
# A caveat is added if over _MAX_DUPLICATE_FRACTION of the test samples duplicate a training or validation sample.
_MAX_DUPLICATE_FRACTION = 0.01

MAX_CLASSES = 25_000
_CHUNK_SIZE = 2000


class SeenSampleMasks(NamedTuple):
    """Boolean masks over the rows of a dataset that mark the samples used to produce a checkpoint."""

    trained: np.ndarray
    seen: np.ndarray  # True for each row that the checkpoint was trained or validated on.


def exclude_seen_samples(
    info: DataInfo, rows: RowMetadata, split: Split, exposure: SeenSampleMasks, has_folds: bool
) -> Split:
    """Return `split` without the test samples that `exposure` marks as seen.

    A seen test sample is swapped with an unseen sample if the split rule allows it, and is dropped otherwise. Trained
    samples are removed from the validation split in the same way, provided that at least half of it remains.
    """
    # Rows with the same group ID must stay in the same split.
    groups = rows.groups if info.split.kind is SplitStrategy.GROUP else rows.keys
    trained, seen = (compute_membership_mask(groups, groups[mask]) for mask in exposure)
    is_movable = (rows.provided_splits == TRAIN) & (info.split.kind is not SplitStrategy.TIME)
    train, val, test = split

    def replace_excluded_rows(held_out: np.ndarray, is_excluded: np.ndarray, pool: np.ndarray) -> np.ndarray:
        removed_count = np.count_nonzero(is_excluded[held_out] & is_movable[held_out])
        eligible = pool[is_movable[pool] & ~is_excluded[pool]]
        added = eligible[compute_membership_mask(groups[eligible], groups[eligible[:removed_count]])]
        is_kept = ~is_excluded[held_out]
        retained = held_out[is_kept]
        return np.concatenate([retained, added])

    # With cross-validation, each unseen sample is already tested in its own fold, so no replacements are drawn.
    new_test = replace_excluded_rows(test, seen, split.seen[:0] if has_folds else split.seen)
    if len(new_test) < _MIN_TEST_SAMPLES:
        raise BadInputError(
            f"The checkpoint of --weights was trained or validated on {seen[test].sum():,} of the "
            f"{len(test):,} test samples of {info.name}{' in one fold' if has_folds else ''}, so too few test "
            f"samples remain ({len(new_test)}; expected at least {_MIN_TEST_SAMPLES}). "
            f"{'Omit --folds, or pass' if has_folds else 'Pass'} --test with samples that it has not seen."
        )
    train = np.concatenate([train, test[is_movable[test]]])
    train, val = (part[~compute_membership_mask(part, new_test)] for part in (train, val))
    new_val = replace_excluded_rows(val, trained, train)
    if 2 * len(new_val) < len(split.val):
        new_val = val if len(val) else train[: len(split.val)]
    train = np.concatenate([train, val[is_movable[val]]])
    train = train[~compute_membership_mask(train, new_val)]
    return Split(*(sort_indices_by_key(part, rows.keys) for part in (train, new_val, new_test)))


class Dataset:
    def __init__(
        self,
        directory: Path,
        folds: int | None = None,
        metric: str | None = None,
        exposure: SeenSampleMasks | None = None,
    ) -> None:
        self.directory = directory
        self.folds = folds
        self.exposure = exposure
        self._stored_info = replace(from_json(DataInfo, (directory / INFO_FILENAME).read_bytes()), chosen_metric=metric)
        with np.load(directory / ROWS_FILENAME) as arrays:
            self.targets, self.keys, self.provided_splits, self.groups = (arrays[name] for name in RowMetadata._fields)
        self._cached_split: tuple[int, Split] | None = None

    @cached_property
    def inputs(self) -> np.ndarray:
        """The inputs: uint8 images of shape (samples, height, width, channels), or float32 vectors."""
        return np.load(self.directory / INPUTS_FILENAME, mmap_mode="r")

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.read_parquet(self.directory / TABLE_FILENAME)

    def get_split(self, fold: int | None = None) -> Split:
        """Return the training, validation and test indices of `fold`. The most recent result is cached."""
        fold = fold or 0
        if self._cached_split is None or self._cached_split[0] != fold:
            rows = RowMetadata(self.targets, self.keys, self.provided_splits, self.groups)
            split = split_rows(self._stored_info, rows, self.folds, fold)
            if self.exposure:
                split = exclude_seen_samples(self._stored_info, rows, split, self.exposure, bool(self.folds))
            self._cached_split = fold, split
        return self._cached_split[1]

    def hash_rows(self, columns: list[str]) -> np.ndarray:
        """Return a hash of each row.

        Table rows are hashed by `columns` only, so that a different target or an added column does not change the
        hashes.
        """
        if not columns:
            return self.keys
        from bench.data.tabular.table import hash_rows

        return hash_rows(self.table[columns])

    @cached_property
    def info(self) -> DataInfo:
        stored_info = self._stored_info
        split = self.get_split()
        indices_by_split = split._asdict()
        is_duplicate = compute_membership_mask(self.keys[split.test], self.keys[split.seen])
        group_counts = {}
        if stored_info.split.kind is SplitStrategy.GROUP:
            group_counts = {name: count_groups(self.groups[rows]) for name, rows in indices_by_split.items()}
        imbalanced, minority_class = self._detect_imbalance(split)
        return replace(
            stored_info,
            folds=self.folds,
            counts={name: len(rows) for name, rows in indices_by_split.items()},
            group_counts=group_counts,
            imbalanced=imbalanced,
            rarest=minority_class,
            test_copies=int(is_duplicate.sum()),
            caveats=[*stored_info.caveats, *self._iter_split_caveats(split, float(is_duplicate.mean()))],
        )

    def _detect_imbalance(self, split: Split) -> tuple[bool, int | None]:
        """Return whether the training classes are imbalanced and, for two classes, the minority class index."""
        if not self._stored_info.task.has_classes:
            return False, None
        class_counts = np.bincount(self.targets[split.train], minlength=self._stored_info.outputs)
        if class_counts.max() <= _MAX_BALANCED_RATIO * class_counts.min():
            return False, None
        return True, int(class_counts.argmin()) if len(class_counts) == 2 else None

    def _iter_split_caveats(self, split: Split, duplicate_fraction: float) -> Iterator[str]:
        """Yield the caveats that depend on the rows assigned to each part of `split`."""
        stored_info = self._stored_info
        column = stored_info.split.column
        if duplicate_fraction > _MAX_DUPLICATE_FRACTION and not stored_info.repeats_are_samples:
            yield f"{duplicate_fraction:.0%} of the test samples were trained on too, which inflates the scores."
        test_groups, seen_groups = self.groups[split.test], self.groups[split.seen]
        if not (stored_info.split.is_random or self.folds or np.ptp(test_groups)):
            yield (
                f"The test split has one value of {column}, so the intervals do not cover variation between its values."
            )
        if stored_info.split.kind is SplitStrategy.GROUP and np.isin(test_groups, seen_groups).any():
            yield (
                f"The test split shares values of {column} with training, so the scores may not generalize to "
                "new values."
            )
        if stored_info.split.kind is SplitStrategy.TIME and test_groups.min() < seen_groups.max():
            yield (
                f"The test split is not later in {column} than training, so the scores may not generalize to "
                "future data."
            )
        if stored_info.task.has_classes and len(
            unseen_labels := np.setdiff1d(self.targets[split.test], self.targets[split.train])
        ):
            names = format_truncated_list([stored_info.classes[label] for label in unseen_labels], 10)
            yield f"These classes are tested but have no training samples: {names}."

    def validate_metric(self) -> None:
        """Raise BadInputError unless the metric supports the task and is defined on every fold."""
        info = self._stored_info
        if info.chosen_metric and METRICS[info.chosen_metric] not in info.task.metrics:
            names = ", ".join(metric.name for metric in info.task.metrics)
            raise BadInputError(
                f"--metric {info.chosen_metric} does not apply to {info.task.name}. Choose from: {names}."
            )
        if info.split.is_random and not info.metric.needs_distinct_targets:
            return
        for split in map(self.get_split, range(self.folds or 1)):
            if info.metric.needs_distinct_targets and not all(np.ptp(self.targets[rows]) for rows in split):
                split_name, targets = next(
                    (name, self.targets[rows])
                    for name, rows in split._asdict().items()
                    if not np.ptp(self.targets[rows])
                )
                target = repr(info.classes[targets[0]]) if info.task.has_classes else str(targets[0])
                raise BadInputError(
                    f"{info.name}: all {len(targets):,} samples of the {split_name} split have the same target, "
                    f"{target}, so {info.metric.label} is undefined; expected at least 2 distinct targets. Pass "
                    "another --metric or --split, or fewer --folds."
                )


def validate_class_count(name: str, classes: list[str], hint: str) -> None:
    if len(classes) < 2:
        raise BadInputError(f"{name} has only one class ({', '.join(classes)}); at least two are required. {hint}")
    if len(classes) > MAX_CLASSES:
        raise BadInputError(f"{name} has {len(classes):,} classes, exceeding the limit of {MAX_CLASSES:,}. {hint}")


def write_dataset_metadata(
    directory: Path,
    info: DataInfo,
    targets: np.ndarray,
    keys: np.ndarray,
    provided_splits: np.ndarray,
    groups: np.ndarray | None = None,
) -> None:
    """Write rows.npz and info.json to `directory`, which completes a decoded dataset.

    The arrays are the fields of `RowMetadata`. `groups` is required unless the split is random.
    """
    if groups is None:
        groups = np.zeros(len(keys), np.int8)
    elif info.split.kind is SplitStrategy.GROUP:
        groups = renumber_groups(groups, keys, merge_duplicates=not (info.repeats_are_samples or provided_splits.any()))
    rows = RowMetadata(targets, keys, provided_splits, groups)
    order = np.lexsort((groups, targets, keys, provided_splits))
    content = [array[order].tobytes().hex() for array in (keys, targets, provided_splits)]
    if not info.split.is_random:
        content += [info.split.kind, groups[order].tobytes().hex()]
    # Trailing zeros are stripped from class names, so that the classes "1.0" and "1" have the same fingerprint.
    info = replace(
        info,
        fingerprint=compute_digest(content, [re.sub(r"^(-?\d+)\.0+$", r"\1", name) for name in info.classes]),
        given_splits=[Split._fields[split_code] for split_code in (VAL, TEST) if split_code in provided_splits],
        notes=[*info.notes, *_iter_duplicate_notes(info, keys[provided_splits == TRAIN])],
    )
    np.savez(directory / ROWS_FILENAME, **rows._asdict())
    (directory / INFO_FILENAME).write_text(to_json(to_dict(info)))


def _iter_duplicate_notes(info: DataInfo, keys: np.ndarray) -> Iterator[str]:
    if not info.split.is_random:
        return
    if info.repeats_are_samples:
        yield "Few distinct rows are possible, so identical rows count as separate samples."
        return
    if duplicate_count := np.count_nonzero(np.diff(np.sort(keys)) == 0):
        yield f"Samples with duplicate inputs: {duplicate_count:,}."
    if duplicate_count and (frequent_count := find_frequent_duplicates(keys).sum()):
        yield (
            f"{frequent_count:,} of the samples have very common inputs. They are used only for training, and are not "
            "scored."
        )


def hash_samples(samples: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of the bytes of each sample."""
    hashes = (hashlib.sha256(sample.tobytes()).digest()[:8] for sample in samples)
    return np.frombuffer(b"".join(hashes), "<u8")


def iter_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[start : start + _CHUNK_SIZE] for start in range(0, len(array), _CHUNK_SIZE))


def write_pixels(path: Path, shape: tuple[int, ...], chunks: Iterable[np.ndarray]) -> None:
    with open_pixel_file(path, shape) as file:
        for chunk in chunks:
            file.write(chunk.tobytes())


@contextmanager
def open_pixel_file(path: Path, shape: tuple[int, ...]) -> Iterator[BinaryIO]:
    """Open a uint8 .npy file of `shape` for sequential writing.

    A memory map is not used, because writing to one crashes the process on a full disk instead of raising OSError.
    """
    header = {"descr": np.dtype(np.uint8).str, "fortran_order": False, "shape": shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        yield file
