"""Writing a table, or the images whose pixels it holds, to a cache entry, and detecting target leakage.

Leaking columns are reported but not removed, because only the user knows whether they exist at prediction time.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from bench.config.options import Options
from bench.config.specs import SplitRule, SplitStrategy
from bench.data import names
from bench.data.dataset import TABLE_FILENAME, write_dataset_metadata
from bench.data.images.pixels import to_image_items
from bench.data.images.writing import store_image_arrays
from bench.data.splits import Split, compute_collision_probability, has_independent_duplicates
from bench.data.tabular.cells import TableReader
from bench.data.tabular.features import compute_feature_layout
from bench.data.tabular.parsers import is_categorical
from bench.data.tabular.readers import RawTable, read_raw_table
from bench.data.tabular.table import ParsedTable, hash_rows, parse_column_overrides, parse_table, resolve_target_column
from bench.data.tabular.values import parse_new_rows
from bench.errors import BadInputError, format_truncated_list
from bench.registry.entries import Images
from bench.storage.data_info import Column, ColumnType, DatasetType
from bench.tasks import CLASSIFICATION

_CHANNEL_COUNTS = (1, 3)

_MIN_LEAK_ROWS = 30
# A column is reported as a leak if the adjacent row in its sort order predicts the target with R² above this threshold.
_MIN_NEIGHBOR_R2 = 0.95
# A column is reported as a leak if a linear fit on it predicts the target with R² above this threshold.
_MIN_LINEAR_R2 = 0.88
_MIN_FORMULA_R2 = 0.9995
# A column is tested as a formula term only if the fraction of its rows with a value exceeds this threshold.
_MIN_PRESENT_FRACTION = 0.9
_MAX_FORMULA_TERMS = 10
_MAX_FORMULA_COLUMNS = 500

MAX_FEATURE_VALUES = 2 * 10**9


def store_pixel_table(directory: Path, name: str, raw_tables: dict[str, RawTable], options: Options) -> None:
    if options.log_target or options.task not in (None, CLASSIFICATION.name):
        conflicting_option = "--log-target" if options.log_target else f"--task {options.task}"
        raise BadInputError(
            f"With --input-shape the rows are images, which require --task classification; got {conflicting_option}. "
            f"Remove {conflicting_option}."
        )
    raw_table = raw_tables["train"]
    shape = list(options.input_shape or ())
    target = resolve_target_column(raw_table, options)
    split_column = raw_table.find_column(SplitRule.parse(options.split or "random").column)
    pixel_columns = _find_pixel_columns(
        raw_table, {target, split_column, *parse_column_overrides(raw_table, options, target)}, shape
    )
    table = parse_table(raw_tables, replace(options, task=CLASSIFICATION.name), excluded_columns=set(pixel_columns))
    columns = [
        replace(column, kind=ColumnType.IGNORED, guessed=False) if column.is_feature else column
        for column in table.columns
    ]
    columns += [Column(pixel, ColumnType.NUMBER, 0) for pixel in pixel_columns]
    info = replace(table.build_data_info(name), kind=DatasetType.IMAGES, columns=columns, pixel_shape=shape)
    items = [
        item for reader in table.readers for item in to_image_items(list(read_pixels(reader, pixel_columns, shape)))
    ]
    images = Images(
        items,
        table.targets,
        [Split._fields[split_index] for split_index in table.provided_splits],
        table.target.classes,
    )
    store_image_arrays(directory, images, options.image_size, info, table.holdout.groups)


def _find_pixel_columns(raw_table: RawTable, excluded: Collection[str | None], shape: Sequence[int]) -> list[str]:
    """Return the names of the pixel columns in file order, without the columns in `excluded`."""
    if not (len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS))):
        raise BadInputError(
            "For a table, --input-shape must be an image shape: H,W, or C,H,W or H,W,C with 1 or 3 channels C, "
            f"such as 1,28,28 or 32,32,3; got {tuple(shape)}."
        )
    columns = [name for name in raw_table.frame.columns if name not in excluded]
    if len(columns) > math.prod(shape):
        columns = [name for name in columns if not (names.is_row_id_name(name) or names.is_subject_name(name))]
    if len(columns) != math.prod(shape):
        raise BadInputError(
            f"--input-shape {','.join(map(str, shape))} requires {math.prod(shape):,} pixels, but {raw_table.path} has "
            f"{len(columns):,} columns besides the target ({format_truncated_list(columns, 3)}). "
            "Correct the shape, or --ignore the other columns."
        )
    return columns


def read_pixels(reader: TableReader, columns: Sequence[str], shape: Sequence[int]) -> np.ndarray:
    """Return the unscaled pixel values with shape (image, height, width[, channel])."""
    raw_table = reader.raw_table
    if missing_columns := [name for name in columns if raw_table.find_column(name) is None]:
        raise BadInputError(
            f"{raw_table.path} is missing the pixel columns {format_truncated_list(missing_columns, 5)}; "
            f"expected all {len(columns):,} pixel columns of the training table, "
            f"got {len(columns) - len(missing_columns):,}."
        )
    by_column = np.empty((len(columns), len(raw_table.frame)), np.float32)
    for index, name in enumerate(columns):
        raw_column = reader.get_column(raw_table.require_column(name))
        by_column[index] = raw_column.numbers.values
        if np.isnan(by_column[index]).any():
            raise raw_column.make_cell_error(
                np.isnan(by_column[index]), "is not a number, but every pixel must be numeric"
            )
    images = by_column.T.reshape(-1, *shape)
    return images.transpose(0, 2, 3, 1) if len(shape) == 3 and shape[0] in _CHANNEL_COUNTS else images


def detect_target_leakage(
    frame: pd.DataFrame, targets: np.ndarray, is_classification: bool, groups: np.ndarray | None
) -> list[str]:
    """Return a caveat for the single columns, and one for a combination of columns, that determine `targets`.

    The rows of `frame` must be unique and shuffled. If `groups` is passed, only rows of different groups are compared.
    """
    if len(frame) < _MIN_LEAK_ROWS or not np.ptp(targets):
        return []
    leaking_columns = [
        name for name, values in frame.items() if _is_leaking_column(values, targets, is_classification, groups)
    ]
    caveats = []
    if leaking_columns:
        prefix = "the column" if len(leaking_columns) == 1 else "each of the columns"
        caveats.append(
            _format_leak_caveat(
                f"{prefix} {format_truncated_list(leaking_columns, 10)} alone almost predicts the target",
                leaking_columns,
            )
        )
    if not is_classification and len(terms := next(_iter_formula_terms(frame, targets), [])) > 1:
        caveats.append(
            _format_leak_caveat(
                f"the columns {format_truncated_list(terms, _MAX_FORMULA_TERMS)} together determine the target exactly",
                terms,
            )
        )
    return caveats


def _format_leak_caveat(description: str, names: list[str]) -> str:
    return f"Possible leak: {description}. If that is not known when you predict, add --ignore {','.join(names[:10])}."


def _is_leaking_column(
    column: pd.Series, targets: np.ndarray, is_classification: bool, groups: np.ndarray | None
) -> bool:
    values = (column.cat.codes if is_categorical(column) else column).to_numpy(float)
    order = np.argsort(values, kind="stable")
    first, second = order[:-1], order[1:]
    if groups is not None:
        is_cross_group = groups[first] != groups[second]
        first, second = first[is_cross_group], second[is_cross_group]
    if len(first) < _MIN_LEAK_ROWS / 2:
        return False
    if is_classification:
        # Subtract the class boundaries, which occur even if the column separates the classes perfectly.
        mismatch_count = (targets[first] != targets[second]).sum() - (len(np.unique(targets)) - 1)
        return bool(mismatch_count / len(first) < (1 - _MIN_NEIGHBOR_R2) * (1 - compute_collision_probability(targets)))
    if np.mean((targets[first] - targets[second]) ** 2) < (1 - _MIN_NEIGHBOR_R2) * 2 * targets.var():
        return True
    is_finite = np.isfinite(values)
    if (
        is_categorical(column)
        or is_finite.mean() < 0.5
        or not (np.ptp(values[is_finite]) and np.ptp(targets[is_finite]))
    ):
        return False
    return bool(np.corrcoef(values[is_finite], targets[is_finite])[0, 1] ** 2 > _MIN_LINEAR_R2)


def _iter_formula_terms(frame: pd.DataFrame, targets: np.ndarray) -> Iterator[list[str]]:
    """Yield the names of the columns whose weighted sum, and then whose product, equals `targets`."""
    numeric_frame = frame.select_dtypes("number")
    numeric_frame = numeric_frame.loc[:, numeric_frame.notna().mean() > _MIN_PRESENT_FRACTION].iloc[
        :, :_MAX_FORMULA_COLUMNS
    ]
    is_complete = numeric_frame.notna().all(axis=1).to_numpy()
    numeric_frame, targets = numeric_frame[is_complete], targets[is_complete]
    if len(targets) < _MIN_LEAK_ROWS or not np.ptp(targets):
        return
    yield from _iter_linear_terms(numeric_frame, targets)
    if targets.min() > 0:
        yield from _iter_linear_terms(np.log(numeric_frame.loc[:, numeric_frame.min() > 0]), np.log(targets))


def _iter_linear_terms(numeric_frame: pd.DataFrame, targets: np.ndarray) -> Iterator[list[str]]:
    numeric_frame = numeric_frame.loc[:, numeric_frame.std() > 0]
    if not 0 < 3 * numeric_frame.shape[1] <= len(numeric_frame):
        return
    inputs = ((numeric_frame - numeric_frame.mean()) / numeric_frame.std()).to_numpy()
    outputs = (targets - targets.mean()) / targets.std()
    weights = np.linalg.lstsq(inputs, outputs)[0]
    terms = abs(weights) > 0.01
    if terms.sum() <= _MAX_FORMULA_TERMS and np.var(outputs - inputs[:, terms] @ weights[terms]) < 1 - _MIN_FORMULA_R2:
        yield list(numeric_frame.columns[terms])


def read_split_tables(files: dict[str, Path], options: Options) -> dict[str, RawTable]:
    """Return the raw table of each split.

    A held-out table without target values is skipped unless --test is passed: it is an input for `predict`, as in a
    competition.
    """
    train_table = read_raw_table(files["train"], [options.target] if options.target else [], options.encoding)
    target = resolve_target_column(train_table, options)
    raw_tables = {"train": train_table}
    for split, path in list(files.items())[1:]:
        raw_table = read_raw_table(path, list(train_table.frame.columns), options.encoding)
        column = raw_table.find_column(target)
        if options.test or (column and TableReader(raw_table).get_column(column).present_mask.any()):
            raw_tables[split] = raw_table
        else:
            train_table.notes.append(f"{path.name} has no {target}, so it is not scored; pass it to `predict`.")
    return raw_tables


def store_table(
    directory: Path, name: str, raw_tables: dict[str, RawTable], options: Options, class_values: Sequence[float] = ()
) -> None:
    """Write `raw_tables`, which is keyed by split, to the cache entry in `directory`.

    `class_values` contains the unique values of a non-string target that was passed from Python.
    """
    if options.input_shape:
        return store_pixel_table(directory, name, raw_tables, options)
    if options.image_size:
        raise BadInputError(
            f"--image-size applies only to images, but {name} is a table; got --image-size {options.image_size}. "
            "Remove the option."
        )
    table = parse_table(raw_tables, options)
    raw_table = raw_tables["train"]
    target = table.target
    if table.features.empty:
        excluded_columns = [f"{column.name} ({column.kind})" for column in table.columns]
        raise BadInputError(
            f"{raw_table.path} has no feature columns besides the target {target.column.name!r}; expected at least 1 "
            f"number, date, time or category column, got {format_truncated_list(excluded_columns, 10) or 'none'}."
        )
    frame = _append_held_out_rows(table)
    info = table.build_data_info(name)
    encoding = compute_feature_layout(table.features, table.columns, info.outputs)
    width = encoding.width
    if len(frame) * width > MAX_FEATURE_VALUES:
        raise BadInputError(
            f"{raw_table.path}: {len(frame):,} rows of {width:,} features ({len(frame) * width:,} values) exceed the "
            f"limit of {MAX_FEATURE_VALUES:,} values. Use fewer rows, or exclude columns with --ignore."
        )
    keys = hash_rows(frame)
    by_column = (pd.factorize(values)[0] for _, values in frame.items())
    info = replace(
        info,
        input_shape=[width],
        number_inputs=encoding.numeric_input_indices,
        repeats_are_samples=has_independent_duplicates(keys, by_column),
        caveats=[*info.caveats, *_find_leak_caveats(table)],
        class_values=list(class_values) if len(class_values) == len(target.classes) else [],
    )
    frame.to_parquet(directory / TABLE_FILENAME, compression=None, use_dictionary=list(frame.select_dtypes("category")))
    write_dataset_metadata(directory, info, table.targets, keys, table.provided_splits, table.holdout.groups)


def _append_held_out_rows(table: ParsedTable) -> pd.DataFrame:
    """Return the features of all splits. Held-out files are parsed with the training schema, as in `predict`."""
    train_features = table.features
    train_reader, *held_out_readers = table.readers
    if not held_out_readers:
        return train_features
    training_categories = {
        name: set(values.cat.categories) for name, values in train_features.select_dtypes("category").items()
    }
    frames = [train_features]
    for reader in held_out_readers:
        frames.append(
            parse_new_rows(
                reader,
                table.columns,
                training_categories,
                reader.raw_table.delimiter == train_reader.raw_table.delimiter,
            )
        )

    def concatenate_column(name: str) -> pd.Categorical | np.ndarray:
        parts = [frame[name] for frame in frames]
        if name not in training_categories:
            return np.concatenate(parts)
        return union_categoricals([part.cat.set_categories(part.cat.categories.astype(str)) for part in parts])

    return pd.DataFrame({name: concatenate_column(name) for name in train_features})


def _find_leak_caveats(table: ParsedTable) -> list[str]:
    rule, split_groups = table.holdout.rule, table.holdout.groups
    rows = table.sample_indices
    frame = table.features.iloc[rows].drop(columns=rule.column, errors="ignore")
    target = table.target
    groups = split_groups[rows] if split_groups is not None and rule.kind is SplitStrategy.GROUP else None
    values = np.exp(target.values[rows]) if target.is_log_transformed else target.values[rows]
    return detect_target_leakage(frame, values, target.task.has_classes, groups)
