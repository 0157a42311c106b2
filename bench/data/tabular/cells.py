"""Parse a raw column as numbers, dates, times or categories. Ambiguous values raise BadInputError."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bench.data.tabular.parsers import (
    NA_VALUES,
    SECONDS_PER_DAY,
    canonicalize_categories,
    find_case_sensitive_codes,
    is_version_column,
    match_date_format,
    match_training_categories,
    parse_dates,
    parse_numbers,
    parse_times,
    strip_trailing_periods,
    to_unix_seconds,
    try_cast_numbers,
)
from bench.data.tabular.readers import STRING_DTYPE, RawTable
from bench.errors import BadInputError
from bench.storage.data_info import ParsingConventions

# Minimum fraction of a column's non-missing cells that must parse as a type for the column to have that type.
_MIN_PARSED_FRACTION = 0.9
_NO_CONVENTIONS = ParsingConventions()
type ValuesByConvention = dict[str, np.ndarray]  # The key is a decimal separator or a date order.


class ParsedColumn(NamedTuple):
    values: np.ndarray  # NaN where a cell does not parse as the requested type.
    convention: str | None = None  # The decimal separator or date order, if parsing needed one.


class TableReader:
    """Provides parsed access to the columns of one `RawTable`.

    An ambiguous decimal separator or date order is resolved by `user_conventions`, then by the other columns, and last
    by the conventions of the training data.
    """

    def __init__(self, raw_table: RawTable, user_conventions: ParsingConventions = _NO_CONVENTIONS) -> None:
        self.raw_table = raw_table
        self.user_conventions = user_conventions

    def get_column(self, name: str, training_conventions: ParsingConventions = _NO_CONVENTIONS) -> "RawColumn":
        return RawColumn(self, name, training_conventions)

    @cached_property
    def decimal(self) -> str | None:
        return self.user_conventions.decimal or self._detect_table_convention(RawColumn.detect_decimal_separator)

    @cached_property
    def date_order(self) -> str | None:
        return self.user_conventions.date_order or self._detect_table_convention(RawColumn.detect_date_order)

    def _detect_table_convention(self, detect_convention: Callable[["RawColumn"], str | None]) -> str | None:
        text_columns = (name for name, dtype in self.raw_table.frame.dtypes.items() if dtype == STRING_DTYPE)
        conventions = {detect_convention(self.get_column(name)) for name in text_columns} - {None}
        return conventions.pop() if len(conventions) == 1 else None


class RawColumn:
    def __init__(self, reader: TableReader, name: str, training_conventions: ParsingConventions) -> None:
        self.reader = reader
        self.raw_table = reader.raw_table
        self.name = name
        self.training_conventions = training_conventions
        self.series: pd.Series = reader.raw_table.frame[name]

    @cached_property
    def factorized(self) -> tuple[np.ndarray, pd.Series]:
        """The index of each row's unique string, and the unique strings. Parsers process each string once."""
        codes, values = pd.factorize(self.series, use_na_sentinel=False)
        unique_strings = pd.Series(values).astype(STRING_DTYPE).fillna("")
        return codes, unique_strings if self.series.dtype == STRING_DTYPE else unique_strings.str.removesuffix(".0")

    @property
    def _unique_strings(self) -> Any:
        return pa.chunked_array(pa.array(self.factorized[1], pa.large_string())).combine_chunks()

    @cached_property
    def present_mask(self) -> np.ndarray:
        if self._fast_parsed_numbers:
            return np.isfinite(self._fast_parsed_numbers.values)
        codes, unique_strings = self.factorized
        return ~unique_strings.str.lower().isin(NA_VALUES).to_numpy(bool)[codes]

    def covers_most_cells(self, mask: np.ndarray) -> bool:
        return bool(mask.sum() >= max(_MIN_PARSED_FRACTION * self.present_mask.sum(), 1))

    @cached_property
    def _fast_parsed_numbers(self) -> ParsedColumn | None:
        if pd.api.types.is_numeric_dtype(self.series):
            values = self.series.to_numpy(float, na_value=np.nan)
            return ParsedColumn(np.where(np.isfinite(values), values, np.nan))
        parsed = try_cast_numbers(pa.array(self.series)) if self.series.dtype == STRING_DTYPE else None
        return ParsedColumn(*parsed) if parsed else None

    @cached_property
    def _number_candidates(self) -> tuple[ValuesByConvention, pd.Categorical]:
        codes, _ = self.factorized
        by_separator, units = parse_numbers(self._unique_strings)
        candidates = {separator: values[codes] for separator, values in by_separator.items()}
        return candidates, units.dictionary_encode().to_pandas().array[codes]

    @property
    def is_unitless_numeric(self) -> bool:
        """Whether the column contains only missing values and numbers without a unit."""
        return self._fast_parsed_numbers is not None

    @cached_property
    def units(self) -> pd.Categorical:
        """The unit of each number, or "" if it has none."""
        if self._fast_parsed_numbers:
            return pd.Categorical.from_codes(np.zeros(len(self.series), np.int8), [""])
        return self._number_candidates[1]

    def detect_decimal_separator(self) -> str | None:
        if self._fast_parsed_numbers:
            return self._fast_parsed_numbers.convention
        candidates, _ = self._number_candidates
        separator = _find_best_convention(candidates)
        return separator if separator and self.covers_most_cells(np.isfinite(candidates[separator])) else None

    @cached_property
    def numbers(self) -> ParsedColumn:
        if self._fast_parsed_numbers:
            return self._fast_parsed_numbers
        candidates, _ = self._number_candidates

        def resolve_separator() -> str | None:
            defaults_to_point = self.raw_table.delimiter in (",", None)
            return self.reader.decimal or self.training_conventions.decimal or ("point" if defaults_to_point else None)

        return self._select_convention(candidates, resolve_separator, "--decimal point or --decimal comma")

    @cached_property
    def has_date_format(self) -> bool:
        if self._fast_parsed_numbers or pd.api.types.is_datetime64_any_dtype(self.series):
            return not self._fast_parsed_numbers
        return self.covers_most_cells(
            match_date_format(pc.utf8_normalize(self._unique_strings, "NFKC"))[self.factorized[0]]
        )

    @cached_property
    def _date_candidates(self) -> ValuesByConvention:
        by_order = parse_dates(pc.utf8_normalize(self._unique_strings, "NFKC"))
        return {order: days[self.factorized[0]] for order, days in by_order.items()}

    def detect_date_order(self) -> str | None:
        return (
            _find_best_convention(self._date_candidates)
            if self.has_date_format and not self.has_version_strings
            else None
        )

    @property
    def has_version_strings(self) -> bool:
        unique_strings = self.factorized[1]
        return is_version_column(unique_strings[~unique_strings.str.lower().isin(NA_VALUES)])

    @cached_property
    def dates(self) -> ParsedColumn:
        """The values as days since 1970-01-01."""
        if pd.api.types.is_datetime64_any_dtype(self.series):
            return ParsedColumn(to_unix_seconds(self.series) / SECONDS_PER_DAY)
        hint = "--date-order day-first or --date-order month-first"
        return self._select_convention(
            self._date_candidates, lambda: self.reader.date_order or self.training_conventions.date_order, hint
        )

    @cached_property
    def hours(self) -> np.ndarray:
        return parse_times(self._unique_strings)[self.factorized[0]] / 3600

    @cached_property
    def case_sensitive_codes(self) -> list[str]:
        codes, unique_strings = self.factorized
        return find_case_sensitive_codes(unique_strings, np.bincount(codes))

    def parse_categories(
        self, case_sensitive: Collection[str] | None, training_categories: Collection[str] | None = None
    ) -> pd.Categorical:
        """Return the column as canonical categories, matched to `training_categories` unless it is None.

        Only an empty cell is missing, because `NA` and `None` are valid categories in many tables.
        """
        codes, unique_strings = self.factorized
        values = canonicalize_categories(unique_strings, case_sensitive)
        values = (
            strip_trailing_periods(values, values)
            if training_categories is None
            else match_training_categories(values, training_categories)
        )
        return pd.Categorical(values.replace("", None).astype(object)).take(codes)

    def _select_convention(
        self, candidates: ValuesByConvention, resolve_convention: Callable[[], str | None], hint: str
    ) -> ParsedColumn:
        convention = _find_best_convention(candidates)
        first, second = candidates.values()
        is_ambiguous = (first != second) & ~(np.isnan(first) & np.isnan(second))
        if convention is None and is_ambiguous.any():
            convention = resolve_convention()
            if convention is None and self.covers_most_cells(np.isfinite(first) | np.isfinite(second)):
                conventions = " and ".join(map(repr, candidates))
                raise self.make_cell_error(
                    is_ambiguous, f"parses differently under {conventions}, so it is ambiguous. Pass {hint}"
                )
        return (
            ParsedColumn(candidates[convention], convention)
            if convention
            else ParsedColumn(np.where(is_ambiguous, np.nan, first))
        )

    def format_example(self, mask: np.ndarray) -> str:
        """Format the value and line number of the first row selected by `mask`."""
        row = int(np.argmax(mask))
        return f"{str(self.series.iloc[row])[:40]!r} on line {self.series.index[row]}"

    def make_cell_error(self, invalid_mask: np.ndarray, reason: str) -> BadInputError:
        """Return an error with the location and value of the first row selected by `invalid_mask`."""
        row = int(np.argmax(invalid_mask))
        location = self.raw_table.format_location(self.series.index[row])
        return BadInputError(f"{location}, column {self.name!r}: {str(self.series.iloc[row])[:200]!r} {reason}.")


def _find_best_convention(candidates: ValuesByConvention) -> str | None:
    """Return the convention in `candidates` that parses the most cells, or None if all parse the same number."""
    parsed_counts = {name: np.isfinite(values).sum() for name, values in candidates.items()}
    return None if len(set(parsed_counts.values())) == 1 else max(parsed_counts, key=lambda name: parsed_counts[name])
