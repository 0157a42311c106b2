"""Schema inference: the type of each feature column, and the task and values of the target column."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bench.data import names
from bench.data.dataset import validate_class_count
from bench.data.tabular.cells import RawColumn
from bench.data.tabular.parsers import (
    CURRENCIES,
    PERCENT,
    canonicalize_categories,
    convert_numbers_to_dates,
    is_sentinel_date,
    match_training_categories,
)
from bench.data.tabular.readers import STRING_DTYPE
from bench.data.tabular.values import check_ambiguous_percentages, parse_float_values
from bench.errors import BadInputError, format_truncated_list
from bench.storage.data_info import Column, ColumnType
from bench.tasks import CLASSIFICATION, REGRESSION, TASKS, Task

_MAX_NUMERIC_LEVELS = 10
_LOW_CARDINALITY_LIMIT = 20
_MAX_NA_VALUES = 1000
_UNIT_SYMBOLS = (*CURRENCIES, PERCENT)
_NUMBER_CHARACTERS = "0123456789+-\u2212.,' \xa0\u202f"
_EXCLUDED_REMARK = "excluded"
_EXCEL_DATE_RANGE = (36_526, 51_136)  # Spreadsheet serial dates of the years 2000 to 2039.
_PLAUSIBLE_DAY_RANGE = (-25_567, 47_482)  # The years 1900 to 2099, in days since 1970-01-01.

MAX_INTEGER_CLASSES = 20
_MAX_PLAUSIBLE_CLASSES = 200
# Minimum mean rows per class for a target with more than MAX_INTEGER_CLASSES integers to be class labels.
_MIN_ROWS_PER_CLASS = 5


def infer_column(raw_column: RawColumn) -> Column:
    if raw_column.name in raw_column.raw_table.categorical_columns:
        return build_column_schema(raw_column, ColumnType.CATEGORY)
    for column in _iter_candidate_schemas(raw_column):
        values = parse_float_values(raw_column, column)
        if not raw_column.covers_most_cells(np.isfinite(values)):
            continue
        column = _add_column_statistics(raw_column, column, values)
        unique_count = len(pd.unique(values[np.isfinite(values)]))
        # With at most _MAX_NUMERIC_LEVELS unique numbers, an unparsed value such as "3+" indicates categories.
        if column.unreadable and unique_count <= _MAX_NUMERIC_LEVELS:
            break
        if unique_count == 1 and column.missing in (0, len(values)):
            return Column(raw_column.name, ColumnType.CONSTANT, column.missing, _EXCLUDED_REMARK)
        return (
            _refine_numeric_schema(raw_column, column, values, unique_count)
            if column.kind is ColumnType.NUMBER
            else column
        )
    return _infer_text_schema(raw_column)


def build_column_schema(raw_column: RawColumn, column_type: ColumnType) -> Column:
    """Return the schema of `raw_column` for a known `column_type`, without type inference."""
    if column_type is ColumnType.CATEGORY:
        return _build_categorical_schema(raw_column)
    column = build_numeric_schema(raw_column) if column_type is ColumnType.NUMBER else _build_date_schema(raw_column)
    values = parse_float_values(raw_column, column)
    if not np.isfinite(values).any():
        raise raw_column.make_cell_error(
            raw_column.present_mask,
            f"is not a {column_type}; expected at least 1 {column_type} in the column's {len(values):,} rows, got 0",
        )
    return _add_column_statistics(raw_column, column, values)


def _iter_candidate_schemas(raw_column: RawColumn) -> Iterator[Column]:
    if raw_column.has_date_format and (names.is_date_name(raw_column.name) or not raw_column.has_version_strings):
        yield _build_date_schema(raw_column)
    if np.isfinite(raw_column.numbers.values).any():
        yield build_numeric_schema(raw_column)
    yield Column(raw_column.name, ColumnType.TIME, 0)


def build_numeric_schema(raw_column: RawColumn) -> Column:
    """Return a numeric schema with the most frequent unit in `raw_column`."""
    values, decimal = raw_column.numbers
    if raw_column.is_unitless_numeric:
        return Column(raw_column.name, ColumnType.NUMBER, 0, decimal=decimal, unit="")
    unit_counts = raw_column.units[np.isfinite(values)].value_counts().sort_index()
    unit = "" if unit_counts.empty else unit_counts.idxmax()
    symbols = [symbol for symbol in unit_counts.index[unit_counts > 0] if symbol in _UNIT_SYMBOLS]
    if not unit and len(symbols) == 1:
        unit = symbols[0]
    return Column(raw_column.name, ColumnType.NUMBER, 0, decimal=decimal, unit=unit)


def _build_date_schema(raw_column: RawColumn) -> Column:
    if not raw_column.has_date_format and raw_column.covers_most_cells(np.isfinite(raw_column.numbers.values)):
        return Column(raw_column.name, ColumnType.DATE, 0, from_numbers=True)
    return Column(raw_column.name, ColumnType.DATE, 0, order=raw_column.dates.convention)


def _add_column_statistics(raw_column: RawColumn, column: Column, values: np.ndarray) -> Column:
    """Return `column` with the statistics of `values` and a remark that lists the parsing assumptions."""
    is_valid = np.isfinite(values)
    is_unparsed = raw_column.present_mask & ~is_valid
    remarks = []
    if column.kind is ColumnType.NUMBER:
        column = replace(column, largest=float(abs(values[is_valid]).max()))
        check_ambiguous_percentages(raw_column, column, values)
        if column.unit:
            example = raw_column.series.iloc[int(np.argmax(is_valid & (raw_column.units == column.unit)))]
            remarks.append(
                f"its unit is {column.unit if column.unit in _UNIT_SYMBOLS else example.lstrip(_NUMBER_CHARACTERS)}"
            )
    elif column.kind is ColumnType.TIME:
        remarks.append("its first component is parsed as hours")
    else:
        is_sentinel = is_sentinel_date(values)
        is_valid &= ~is_sentinel
        column = replace(column, has_time=len(pd.unique((values[is_valid] % 1).round(6))) > 1)
        remarks += ["its dates are encoded as numbers"] if column.from_numbers else []
        if is_sentinel.any():
            remarks.append(
                f"{is_sentinel.sum():,} cells such as {raw_column.format_example(is_sentinel)} count as missing"
            )
    na_values = []
    if is_unparsed.any():
        remarks.append(
            f"{is_unparsed.sum():,} cells that are not {column.kind}s count as missing, "
            f"e.g. {raw_column.format_example(is_unparsed)}"
        )
        na_values = sorted(raw_column.series[is_unparsed].astype(str).str.lower().value_counts().index[:_MAX_NA_VALUES])
    return replace(
        column,
        missing=int((~is_valid).sum()),
        unreadable=int(is_unparsed.sum()),
        gap_words=na_values,
        remark="; ".join(remarks),
        guessed=bool(remarks),
    )


def _refine_numeric_schema(raw_column: RawColumn, column: Column, values: np.ndarray, unique_count: int) -> Column:
    """Return a date, id or category schema if `values` encode dates, row ids or codes, and else a numeric schema."""
    name = raw_column.name
    finite_values = values[np.isfinite(values)]
    if column.unit:
        return column
    if _is_numeric_date_column(name, finite_values, unique_count):
        return build_column_schema(raw_column, ColumnType.DATE)
    if (finite_values != finite_values.round()).any():
        return column
    # Consecutive ids above 2**53 can be equal as float64, so count the unique strings instead.
    if (column.largest or 0) > 2**53:
        unique_count = len(raw_column.factorized[1])
    is_row_number = (
        unique_count == len(values) and finite_values.min() in (0, 1) and np.ptp(finite_values) == unique_count - 1
    )
    if unique_count >= 0.95 * len(values) and (names.is_row_id_name(name) or is_row_number):
        return Column(name, ColumnType.ID, column.missing, _EXCLUDED_REMARK)
    if names.is_postal_code_name(name) or (names.is_id_name(name) and 2 < unique_count <= len(finite_values) / 2):
        return replace(
            _build_categorical_schema(raw_column), remark="its name indicates that its numbers are codes", guessed=True
        )
    if (
        unique_count > _MAX_NUMERIC_LEVELS
        and _EXCEL_DATE_RANGE[0] <= finite_values.min()
        and finite_values.max() <= _EXCEL_DATE_RANGE[1]
    ):
        remark = "its values could also be spreadsheet serial dates"
        return replace(column, remark="; ".join(filter(None, [column.remark, remark])), guessed=True)
    return column


def _is_numeric_date_column(name: str, finite_values: np.ndarray, unique_count: int) -> bool:
    is_yyyymmdd = (
        unique_count > _MAX_NUMERIC_LEVELS and finite_values.min() >= 19_000_101 and finite_values.max() <= 20_991_231
    )
    if not (is_yyyymmdd or (names.is_date_name(name) and finite_values.min() > 20_000)):
        return False
    days = convert_numbers_to_dates(finite_values)
    return bool(((days >= _PLAUSIBLE_DAY_RANGE[0]) & (days <= _PLAUSIBLE_DAY_RANGE[1])).all())


def _infer_text_schema(raw_column: RawColumn) -> Column:
    name = raw_column.name
    codes, unique_strings = raw_column.factorized
    is_blank = (unique_strings == "").to_numpy(bool)
    missing_count = int(is_blank[codes].sum())
    unique_count = int((~is_blank).sum())
    if unique_count > _LOW_CARDINALITY_LIMIT and unique_count > 0.9 * (len(codes) - missing_count):
        is_key = unique_count == len(codes) and unique_strings.str.fullmatch(r"\S{1,64}").all()
        column_type = ColumnType.ID if is_key or names.is_row_id_name(name) else ColumnType.TEXT
        return Column(name, column_type, missing_count, f"{_EXCLUDED_REMARK}: nearly all values are unique")
    column = _build_categorical_schema(raw_column)
    if (column.levels or 0) + bool(missing_count) < 2:
        return Column(name, ColumnType.CONSTANT, missing_count, _EXCLUDED_REMARK)
    is_number = np.isfinite(raw_column.numbers.values)
    if unique_count > _MAX_NUMERIC_LEVELS and 2 * is_number.sum() > raw_column.present_mask.sum():
        is_unparsed = raw_column.present_mask & ~np.isfinite(
            parse_float_values(raw_column, build_numeric_schema(raw_column))
        )
        return replace(
            column,
            remark=f"not all values are numbers with the same unit, e.g. {raw_column.format_example(is_unparsed)}",
            guessed=True,
        )
    return column


def _build_categorical_schema(raw_column: RawColumn) -> Column:
    case_sensitive = raw_column.case_sensitive_codes
    values = raw_column.parse_categories(case_sensitive)
    category_count = len(values.categories)
    remark = (
        f"case-sensitive values: {format_truncated_list(case_sensitive, 6)}"
        if case_sensitive
        else f"{category_count:,} values"
    )
    missing_count = int(values.isna().sum())
    return Column(
        raw_column.name,
        ColumnType.CATEGORY,
        missing_count,
        remark,
        guessed=bool(case_sensitive),
        levels=category_count,
        cased=case_sensitive,
    )


@dataclass(frozen=True)
class TargetColumn:
    task: Task
    column: Column  # The target's schema: the number format and case sensitivity used for parsing.
    values: np.ndarray
    classes: list[str] = field(default_factory=list)
    is_log_transformed: bool = False
    notes: list[str] = field(default_factory=list)  # Messages that state how `task` was inferred.


def parse_target(raw_column: RawColumn, task_name: str | None, log_target: bool) -> TargetColumn:
    column = build_numeric_schema(raw_column)
    numbers = parse_float_values(raw_column, column)
    finite_values = numbers[np.isfinite(numbers)]
    unique_count = len(pd.unique(finite_values))
    are_integers = bool((finite_values == finite_values.round()).all())
    all_numeric = len(finite_values) == raw_column.present_mask.sum()
    is_numeric = raw_column.covers_most_cells(np.isfinite(numbers)) and (
        all_numeric or unique_count > MAX_INTEGER_CLASSES
    )
    are_codes = is_numeric and are_integers and _has_leading_zeros(raw_column)
    are_labels = are_codes or (
        names.is_label_name(raw_column.name) and unique_count * _MIN_ROWS_PER_CLASS <= len(finite_values)
    )

    notes = []
    note_prefix = f"{raw_column.name} has {unique_count:,} unique integer values"
    if task_name:
        task = TASKS[task_name]
    elif log_target or (is_numeric and not (are_integers and (unique_count <= MAX_INTEGER_CLASSES or are_labels))):
        task = REGRESSION
        could_be_classes = (
            unique_count <= min(len(finite_values) / _MIN_ROWS_PER_CLASS, _MAX_PLAUSIBLE_CLASSES)
            and np.ptp(finite_values) < 2 * unique_count
        )
        if are_integers and could_be_classes and not log_target:
            notes.append(f"{note_prefix}, treated as numeric; --task classification treats them as classes.")
    else:
        task = CLASSIFICATION
        if is_numeric and unique_count > 2:
            notes.append(f"{note_prefix}, treated as classes; --task regression treats them as numeric.")

    if (is_numeric or not task.has_classes) and len(finite_values) < len(numbers):
        raise raw_column.make_cell_error(
            np.isnan(numbers),
            f"is not a number in the column's format ({_format_number_format(column)}); expected a target in every row",
        )
    if not task.has_classes:
        if numbers.min() == numbers.max():
            raise BadInputError(
                f"{_format_column_location(raw_column)} is constant: every value is {numbers[0]:g}; "
                "a target needs at least 2 unique values. Choose another --target."
            )
        return TargetColumn(
            task,
            column,
            _transform_regression_targets(raw_column, numbers, log_target),
            is_log_transformed=log_target,
            notes=notes,
        )
    if log_target:
        raise BadInputError(
            f"--log-target requires regression; got --task {task.name}. Remove --log-target, or pass --task regression."
        )
    column = replace(column, cased=raw_column.case_sensitive_codes)
    _check_missing_labels(raw_column)
    sort_keys = numbers if is_numeric and not are_codes else raw_column.parse_categories(column.cased).codes
    labels = np.unique(sort_keys, return_inverse=True)[1]
    classes = _select_class_names(raw_column, labels)
    validate_class_count(_format_column_location(raw_column), classes, "Choose another --target or --task.")
    return TargetColumn(task, column, labels.astype(np.int64), classes, notes=notes)


def parse_held_out_targets(raw_column: RawColumn, training_target: TargetColumn) -> np.ndarray:
    """Parse the targets of a held-out file with the schema and classes of `training_target`."""
    if not training_target.task.has_classes:
        numbers = parse_float_values(raw_column, training_target.column)
        if np.isnan(numbers).any():
            number_format = _format_number_format(training_target.column)
            raise raw_column.make_cell_error(
                np.isnan(numbers),
                f"is not a number in the training format ({number_format}); expected a target in every row",
            )
        return _transform_regression_targets(raw_column, numbers, training_target.is_log_transformed)
    _check_missing_labels(raw_column)
    codes, unique_strings = raw_column.factorized
    training_classes = canonicalize_categories(
        pd.Series(training_target.classes, dtype=STRING_DTYPE), training_target.column.cased
    ).tolist()
    labels = pd.Index(training_classes).get_indexer(
        match_training_categories(
            canonicalize_categories(unique_strings, training_target.column.cased), training_classes
        )
    )[codes]
    if (labels < 0).any():
        raise raw_column.make_cell_error(
            labels < 0, f"is not one of the training classes: {format_truncated_list(training_target.classes, 10)}"
        )
    return labels


def _format_column_location(raw_column: RawColumn) -> str:
    return f"{raw_column.raw_table.path}, column {raw_column.name!r}"


def _format_number_format(column: Column) -> str:
    unit = f"unit {column.unit}" if column.unit else "no unit"
    return f"{unit}, decimal {column.decimal}" if column.decimal else unit


def _has_leading_zeros(raw_column: RawColumn) -> bool:
    return raw_column.series.dtype == STRING_DTYPE and bool(raw_column.series.str.match(r"0\d").any())


def _transform_regression_targets(raw_column: RawColumn, numbers: np.ndarray, log_target: bool) -> np.ndarray:
    if not log_target:
        return numbers
    if numbers.min() <= 0:
        raise raw_column.make_cell_error(
            numbers <= 0, "has no logarithm; --log-target requires targets greater than 0. Remove --log-target"
        )
    return np.log(numbers)


def _check_missing_labels(raw_column: RawColumn) -> None:
    codes, unique_strings = raw_column.factorized
    is_missing = unique_strings.isin(["", "?"]).to_numpy(bool)[codes]
    if is_missing.any():
        raise raw_column.make_cell_error(
            is_missing, "is not a class label; expected a value other than '' or '?' in every row"
        )


def _select_class_names(raw_column: RawColumn, labels: np.ndarray) -> list[str]:
    """Return the most frequent raw string of each class, so that predictions use the same labels as the file."""
    codes, unique_strings = raw_column.factorized
    string_labels = np.zeros(len(unique_strings), int)
    string_labels[codes] = labels
    string_counts = pd.DataFrame({"label": string_labels, "rows": np.bincount(codes), "text": unique_strings})
    ranked = string_counts.sort_values(["label", "rows", "text"], ascending=[True, False, True])
    return ranked.drop_duplicates("label")["text"].tolist()
