"""Reading column values by a schema and detecting summary rows, for training, test files and `predict` alike."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from bench.data.names import normalize_name
from bench.data.tabular.cells import RawColumn, TableReader
from bench.data.tabular.parsers import (
    BOOLEAN_STRINGS,
    CURRENCIES,
    PERCENT,
    convert_numbers_to_dates,
    is_sentinel_date,
    map_booleans_to_categories,
)
from bench.data.tabular.readers import STRING_DTYPE, RawTable
from bench.errors import BadInputError, format_truncated_list
from bench.storage.data_info import Column, ColumnType, ParsingConventions

_MIN_SUM_TERMS = 5
# Maximum relative difference between a cell and the sum of other rows for the cell to count as their total.
# The tolerance allows for rounded terms.
_SUM_TOLERANCE = 5e-4
# Maximum difference, in standard deviations, between a column's last value and the mean of its other values for the
# last value to count as that mean.
_MEAN_TOLERANCE = 2e-3
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")

type ColumnValues = np.ndarray | pd.Categorical
_MAGNITUDE_SUFFIXES = ("k", "m", "b", "bn", "mn", "mio", "mil", "million", "billion", "lakh", "crore")
_MAX_FRACTION_VALUE = 1.5


class SummaryRowDetector:
    """Counts, for each row, the numeric columns in which its value is the sum of the preceding rows."""

    def __init__(self, raw_table: RawTable) -> None:
        self.raw_table = raw_table
        self.nonzero_counts = np.zeros(len(raw_table.frame), np.int16)
        self.sum_match_counts = np.zeros(len(raw_table.frame), np.int16)
        self.mean_match_count = 0  # Number of columns whose last value is the mean of the other values.
        self.has_unique_mean = False

    def add_column(self, column: np.ndarray) -> None:
        is_present = ~np.isnan(column)
        values = np.where(is_present, column, 0)
        is_term = values != 0
        self.nonzero_counts += is_term
        term_indices = np.flatnonzero(is_term)
        if len(term_indices) <= _MIN_SUM_TERMS:
            return
        expected_sums = values.cumsum() - values
        expected_sums[: term_indices[_MIN_SUM_TERMS]] = np.nan
        expected_sums[0] = values[1:].sum()  # The first row may be the total of the rows below it.
        self.sum_match_counts += is_term & (abs(values - expected_sums) <= _SUM_TOLERANCE * abs(values))
        preceding_values = values[:-1][is_present[:-1]]
        if is_term[-1] and abs(values[-1] - preceding_values.mean()) <= _MEAN_TOLERANCE * preceding_values.std():
            self.mean_match_count += 1
            # The center points of a designed experiment also equal the mean, but they occur in other rows too.
            self.has_unique_mean |= values[-1] not in preceding_values

    def check_values(self) -> None:
        is_sum = (self.sum_match_counts >= 2) & (2 * self.sum_match_counts >= self.nonzero_counts)
        for end in (0, -1):  # In the first or last row, 1 matching column of at most 2 nonzero columns suffices.
            is_sum[end] |= self.sum_match_counts[end] == 1 and self.nonzero_counts[end] <= 2
        if is_sum.any():
            row = int(is_sum.argmax())
            raise self._make_row_error(
                row, f" contains the totals of other rows in {self.sum_match_counts[row]} of its numeric columns"
            )
        if self.mean_match_count == self.nonzero_counts[-1] > 2 and self.has_unique_mean:
            raise self._make_row_error(
                -1, f" contains the means of the other rows in {self.mean_match_count} numeric columns"
            )

    def check_last_row_label(self) -> None:
        frame = self.raw_table.frame
        name, label = next(((name, cell) for name, cell in frame.iloc[-1].items() if str(cell)), ("", ""))
        is_label = name and frame[name].dtype == STRING_DTYPE and normalize_name(label).rstrip(":") in _TOTAL_LABELS
        if is_label and (frame[name] == label).sum() == 1 < len(frame):
            raise self._make_row_error(-1, f", column {name!r}: {label!r} starts a row of totals")

    def _make_row_error(self, row: int, description: str) -> BadInputError:
        location = self.raw_table.format_location(self.raw_table.frame.index[row])
        return BadInputError(f"{location}{description}; expected one sample per row. Remove that line.")


def parse_feature_values(
    raw_column: RawColumn, column: Column, training_categories: Collection[str] | None = None
) -> ColumnValues:
    """Return the feature values of `raw_column`. Pass `training_categories` when parsing new rows."""
    if column.kind is ColumnType.CATEGORY:
        return raw_column.parse_categories(column.cased, training_categories)
    values = parse_float_values(raw_column, column)
    return np.where(is_sentinel_date(values), np.nan, values) if column.kind is ColumnType.DATE else values


def parse_float_values(raw_column: RawColumn, column: Column) -> np.ndarray:
    """Return the values of a number, date or time column, with NaN where a cell is missing or cannot be parsed."""
    if column.kind is ColumnType.TIME:
        return raw_column.hours
    if column.kind is ColumnType.NUMBER:
        return _convert_to_column_unit(raw_column, column)
    if not column.from_numbers:
        return raw_column.dates.values
    return (
        raw_column.dates.values if raw_column.has_date_format else convert_numbers_to_dates(raw_column.numbers.values)
    )


def _convert_to_column_unit(raw_column: RawColumn, column: Column) -> np.ndarray:
    if raw_column.is_unitless_numeric and not column.unit:
        return raw_column.numbers.values
    units = raw_column.units
    divisors = np.array([_get_unit_divisor(unit, column, raw_column) for unit in units.categories])
    return raw_column.numbers.values if (divisors == 1).all() else raw_column.numbers.values / divisors[units.codes]


def _get_unit_divisor(unit: str, column: Column, raw_column: RawColumn) -> float:
    """Return the divisor that converts a number from `unit` to `column.unit`, or NaN if there is no conversion."""
    contains_fractions = column.largest is not None and column.largest <= _MAX_FRACTION_VALUE
    if unit == column.unit or (unit == "" and column.unit not in _MAGNITUDE_SUFFIXES):
        return 1
    if unit in CURRENCIES and not column.unit:
        return 1
    # Releases that stored no unit parsed the percentage cells of a workbook as fractions.
    if unit == PERCENT and column.unit is None:
        return 100 if contains_fractions and raw_column.raw_table.delimiter is None else 1
    return 100 if unit == PERCENT and not column.unit and contains_fractions else np.nan


def parse_new_rows(
    reader: TableReader, columns: list[Column], training_categories: Mapping[str, Collection[str]], same_delimiter: bool
) -> pd.DataFrame:
    """Parse new rows with the training schema `columns`. Raise BadInputError for a cell that does not match it."""
    raw_table = reader.raw_table
    feature_columns = [column for column in columns if column.is_feature]
    if missing_columns := [column.name for column in feature_columns if raw_table.find_column(column.name) is None]:
        raise BadInputError(
            f"{raw_table.path} is missing the columns {format_truncated_list(missing_columns, 40)}, which the "
            f"model was trained on; got the columns {format_truncated_list(list(raw_table.frame.columns), 10)}."
        )
    if len({raw_table.find_column(column.name) for column in feature_columns}) < len(feature_columns):
        missing_columns = [column.name for column in feature_columns if column.name not in raw_table.frame]
        matches = [raw_table.find_column(column.name) for column in feature_columns]
        ambiguous_name = max(matches, key=matches.count)
        raise BadInputError(
            f"{raw_table.path}, column {ambiguous_name!r} matches {matches.count(ambiguous_name)} training columns; "
            "expected 1. "
            f"Use the exact names {format_truncated_list(missing_columns, 40)}."
        )
    totals = SummaryRowDetector(raw_table)
    totals.check_last_row_label()
    values = {}
    for column in feature_columns:
        # A different delimiter indicates a different locale, in which `1,234` may have a different value.
        training_conventions = ParsingConventions(
            decimal=column.decimal if same_delimiter else None, date_order=column.order
        )
        raw_column = reader.get_column(raw_table.require_column(column.name), training_conventions)
        if column.kind is ColumnType.CATEGORY:
            values[column.name] = _parse_new_categories(raw_column, column, training_categories.get(column.name, ()))
        else:
            values[column.name] = _parse_new_floats(raw_column, column)
        if column.kind is ColumnType.NUMBER:
            totals.add_column(values[column.name])
    totals.check_values()
    return pd.DataFrame(values, copy=False)


def _parse_new_categories(raw_column: RawColumn, column: Column, training_categories: Collection[str]) -> ColumnValues:
    values = raw_column.parse_categories(column.cased, training_categories)
    if (
        column.levels == 2
        and map_booleans_to_categories(training_categories)
        and (is_invalid := ~values.isin(training_categories) & raw_column.present_mask).any()
    ):
        raise raw_column.make_cell_error(
            is_invalid,
            f"is neither {' nor '.join(sorted(training_categories))}, the values of this column in the training data",
        )
    return values


def _parse_new_floats(raw_column: RawColumn, column: Column) -> ColumnValues:
    values = parse_feature_values(raw_column, column)
    is_unparsed = raw_column.present_mask & np.isnan(parse_float_values(raw_column, column))
    if is_unparsed.any():
        strings = raw_column.series.astype(str).str.lower()
        if column.kind is ColumnType.NUMBER and column.largest == 1:
            values = np.where(is_unparsed, strings.map(BOOLEAN_STRINGS).to_numpy(float, na_value=np.nan), values)
            is_unparsed &= np.isnan(values)
        if column.gap_words is None and column.unreadable and raw_column.covers_most_cells(np.isfinite(values)):
            return values  # Older releases did not store `column.gap_words`, the strings that count as missing.
        is_unparsed &= ~strings.isin(column.gap_words or []).to_numpy(bool)
    if is_unparsed.any():
        unit = f" in {column.unit}" if column.unit else ""
        raise raw_column.make_cell_error(
            is_unparsed, f"is not a {column.kind}{unit}, unlike the training values. Correct or clear the cell"
        )
    check_ambiguous_percentages(raw_column, column, np.asarray(values))
    return values


def check_ambiguous_percentages(raw_column: RawColumn, column: Column, values: np.ndarray) -> None:
    """Raise BadInputError if no number without `%` in a percentage column exceeds _MAX_FRACTION_VALUE in magnitude."""
    if column.unit != PERCENT or (column.largest or 0) <= _MAX_FRACTION_VALUE:
        return
    is_unitless = (raw_column.units == "") & np.isfinite(values) & (values != 0)
    if is_unitless.any() and abs(values[is_unitless]).max() <= _MAX_FRACTION_VALUE:
        raise raw_column.make_cell_error(
            is_unitless,
            f"may be a fraction or a percentage: the column's unit is %, and no value without % exceeds "
            f"{_MAX_FRACTION_VALUE} in magnitude. Write it with %",
        )
