"""Parsing text as categories, numbers, dates and times."""

import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

BOOLEAN_STRINGS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "f", "n", "0"), False),
}
_MIN_CODE_ROWS = 5
# Minimum row count of a case variant (`Aa`), as a fraction of the rows of all its variants (`AA`, `Aa`, `aa`), for the
# variant to count as a separate code.
_MIN_CODE_FRACTION = 0.05
_MAX_CODE_LENGTH = 4

NA_VALUES = ["", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "none", "null", "missing", "inf", "-inf"]
CURRENCIES = ("R$", "US$", "$", "€", "£", "¥", "₹", "₩", "₽", "USD", "EUR", "GBP", "CHF")
PERCENT = "%"
_NA_CASE_VARIANTS = pa.array(
    {*NA_VALUES, *map(str.upper, NA_VALUES), *map(str.title, NA_VALUES), "NaN"}, pa.large_string()
)
_SYMBOL_PATTERN = "|".join([*CURRENCIES, PERCENT]).replace("$", r"\$")
_UNIT_PATTERN = r"[\pL°]+[23]?(?:[/ .·-]\d*[\pL°]+[23]?){0,2}\.?"
_GROUPING_CHARACTERS = " '\u2019"
_NUMBER_PREFIX_PATTERN = rf"^(?:{_SYMBOL_PATTERN}|[-+(.,\s\x{{2212}}])*\d"
_AMBIGUOUS_NUMBER_PATTERN = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_DETECTION_SAMPLE_SIZE = 1000

SECONDS_PER_DAY = 86_400
_MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NUMERIC_DATE_PATTERN = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*|(19|20)\d\d-[01]\d"
# Matches a date with a month name and a year. It excludes `May 10` (no year) and `Jan-20` (20 may be the day).
_MONTH_NAME_DATE_PATTERN = rf"(.*\d.*\b{_MONTH_PATTERN}\b.*\d\d|.*\b{_MONTH_PATTERN}\b.*(\d{{4}}|\d\D+\d\d)).*"
_DATE_PATTERN = f"(?i)^({_NUMERIC_DATE_PATTERN}|{_MONTH_NAME_DATE_PATTERN})$"
_TIME_PATTERN = r"\d{1,3}(?::[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?| ?[AaPp][Mm])"
_TIME_PARTS_PATTERN = r"^(?P<hours>\d+):?(?P<minutes>\d*):?(?P<seconds>[\d.]*) ?(?P<half>[ap]?)m?$"
_EXCEL_UNIX_EPOCH = 25_569
# Range of valid dates, in days since 1970-01-01. It excludes the years 1 and 9999, the sentinels for a missing date.
_NON_SENTINEL_DAY_RANGE = (-700_000, 350_000)


def is_categorical(values: pd.Series) -> bool:
    return bool(values.dtype == "category")


def find_case_sensitive_codes(strings: pd.Series, counts: np.ndarray) -> list[str]:
    """Return the frequent short codes that differ only in case, such as `AA` and `Aa`, but not `Yes` and `yes`."""
    normalized = _normalize_strings(strings)
    is_short = (normalized.str.len() <= _MAX_CODE_LENGTH).to_numpy(bool)
    row_counts = pd.Series(counts[is_short]).groupby(normalized[is_short].to_numpy(object)).sum()
    lowercase = row_counts.index.map(str.lower)
    frequent_codes = row_counts[
        (row_counts >= _MIN_CODE_ROWS)
        & (row_counts >= _MIN_CODE_FRACTION * row_counts.groupby(lowercase).transform("sum"))
    ].index
    variants_by_lowercase: dict[str, list[str]] = {}
    for code in frequent_codes:
        variants_by_lowercase.setdefault(code.lower(), []).append(code)
    case_sensitive = {
        word
        for word, variants in variants_by_lowercase.items()
        if len(variants) > 1 and _is_case_sensitive_code(word, variants)
    }
    return sorted(row_counts.index[lowercase.isin(case_sensitive)])


def _is_case_sensitive_code(word: str, variants: list[str]) -> bool:
    has_word_casing = set(variants) <= {word, word.upper(), word.capitalize()} and len(set(word)) > 1
    return word not in ("no", "na", "ok", "ja", "si") and (len(word) <= 2 or not has_word_casing)


def canonicalize_categories(strings: pd.Series, case_sensitive: Collection[str] | None) -> pd.Series:
    """Map equivalent strings, such as `Yes` and `yes` or `1.0` and `1`, to one canonical form."""
    normalized = _normalize_strings(strings)
    is_letter = normalized.str.len() == 1
    case_folded = normalized.str.lower().mask(is_letter, normalized.str.upper())
    return case_folded.mask(is_letter if case_sensitive is None else normalized.isin(case_sensitive), normalized)


def _normalize_strings(strings: pd.Series) -> pd.Series:
    normalized = strings.str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    return normalized.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)


def strip_trailing_periods(values: pd.Series, categories: Collection[str]) -> pd.Series:
    """Remove the trailing period of each value that is in `categories` without it, such as `yes.` for `yes`."""
    with_period = values[values.str.endswith(".") & (values != ".")]
    if with_period.empty:
        return values
    stripped = with_period.str.removesuffix(".")
    return values.mask(_is_in_categories(stripped, categories).reindex(values.index, fill_value=False), stripped)


def _is_in_categories(values: pd.Series, categories: Collection[str]) -> pd.Series:
    """Return `values.isin(categories)`, using the object dtype to avoid one pyarrow conversion per category."""
    return values.astype(object).isin(categories)


def map_booleans_to_categories(categories: Collection[str]) -> dict[bool, str]:
    """Return the category for True and for False, or an empty dict if `categories` is not a boolean pair."""
    by_boolean = {BOOLEAN_STRINGS.get(value.lower()): value for value in categories}
    return (
        {boolean: by_boolean[boolean] for boolean in (True, False)}
        if len(categories) == 2 and set(by_boolean) == {True, False}
        else {}
    )


def match_training_categories(values: pd.Series, categories: Collection[str]) -> pd.Series:
    """Replace each value with the equivalent entry of the training `categories`.

    For example, `1` matches `true`, and `7` matches `007`, whose leading zeros a spreadsheet removes.
    """
    values = values.where(_is_in_categories(values, categories), strip_trailing_periods(values, categories))
    aliases = {value.lstrip("0") or "0": value for value in categories if value.isdecimal()}
    if by_boolean := map_booleans_to_categories(categories):
        aliases = {word: by_boolean[boolean] for word, boolean in BOOLEAN_STRINGS.items()}
    matched = values.str.lower().str.replace(r"^0+(\d+)$", r"\1", regex=True).map(aliases)
    return values.where(_is_in_categories(values, categories) | matched.isna(), matched.astype(values.dtype))


class NumberCandidates(NamedTuple):
    # The values for the keys "point" and "comma", with NaN where a string is not a number.
    by_separator: dict[str, np.ndarray]
    units: Any  # A pyarrow array, with "" for a number without a unit.


def try_cast_numbers(strings: Any) -> tuple[np.ndarray, str | None] | None:
    """Cast `strings` directly to floats, which is faster than `parse_numbers`.

    Return the values and the decimal separator, if any. Return None if a string is neither missing nor a number without
    a unit, or if the separator is ambiguous.
    """
    head = strings[:_DETECTION_SAMPLE_SIZE]
    uses_commas = _contains_substring(head, ",")
    if _try_cast_strings(head, uses_commas) is None or (values := _try_cast_strings(strings, uses_commas)) is None:
        return None
    decimal_separator = "," if uses_commas else "."
    if not _contains_substring(strings, decimal_separator):
        return values, None
    with_separator = pc.replace_substring(head.filter(pc.match_substring(head, decimal_separator)), ",", ".")
    is_unambiguous = pc.any(
        pc.invert(pc.match_substring_regex(with_separator, _AMBIGUOUS_NUMBER_PATTERN + r"|^\.$"))
    ).as_py()
    return (values, "comma" if uses_commas else "point") if is_unambiguous else None


def _contains_substring(strings: Any, substring: str) -> bool:
    return bool(pc.any(pc.match_substring(strings, substring)).as_py())


def _try_cast_strings(strings: Any, uses_commas: bool) -> np.ndarray | None:
    is_missing = pc.is_in(strings, _NA_CASE_VARIANTS)
    if pc.any(is_missing).as_py():
        strings = pc.if_else(is_missing, None, strings)
    if uses_commas:
        if _contains_substring(strings, "."):
            return None
        strings = pc.replace_substring(strings, ",", ".")
    try:
        return _cast_to_finite_floats(strings)
    except pa.ArrowInvalid:
        return None


def _cast_to_finite_floats(strings: Any) -> np.ndarray:
    values = pc.cast(strings, pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def parse_numbers(strings: Any) -> NumberCandidates:
    strings = pc.utf8_normalize(strings, "NFKC")
    strings = pc.if_else(pc.match_substring_regex(strings, _NUMBER_PREFIX_PATTERN), strings, "")
    strings, symbols = _extract_units(strings, f"(?P<unit>{_SYMBOL_PATTERN})", "")
    strings, words = _extract_units(strings, rf"(?P<last>[\d.)]) ?(?P<unit>{_UNIT_PATTERN})$", r"\1")
    singular = pc.replace_substring_regex(pc.utf8_lower(words), r"^(.{2,}?)s?\.?$", r"\1")
    units = pc.binary_join_element_wise(symbols, singular, pa.scalar("", strings.type))
    unitless = pc.replace_substring(pc.utf8_trim_whitespace(strings), "\u2212", "-")
    for negative_pattern in (r"^\((.*)\)$", r"^(.*\d)-$"):
        if pc.any(pc.match_substring_regex(unitless, negative_pattern)).as_py():
            unitless = pc.replace_substring_regex(unitless, negative_pattern, r"-\1")
    return NumberCandidates(
        {"point": _parse_with_separators(unitless, ".", ","), "comma": _parse_with_separators(unitless, ",", ".")},
        units,
    )


def _extract_units(strings: Any, pattern: str, replacement: str) -> tuple[Any, Any]:
    """Return `strings` with `pattern` replaced by `replacement`, and the `unit` group of each match."""
    if not pc.any(pc.match_substring_regex(strings, pattern)).as_py():
        return strings, pa.repeat(pa.scalar("", strings.type), len(strings))
    units = pc.struct_field(pc.extract_regex(strings, pattern), "unit").fill_null("")
    return pc.replace_substring_regex(strings, pattern, replacement, max_replacements=1), units


def _parse_with_separators(strings: Any, decimal_separator: str, thousands_separator: str) -> np.ndarray:
    grouping = f"[{thousands_separator}{_GROUPING_CHARACTERS}]"
    # The last alternative matches Indian digit grouping, such as 12,34,567.
    integer_part = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d\d\d)+|[1-9]\d?({grouping}\d\d)+{grouping}\d\d\d)"
    is_valid = pc.match_substring_regex(
        strings, rf"^[+-]?({integer_part}([{decimal_separator}]\d*)?|[{decimal_separator}]\d+)([eE][+-]?\d+)?$"
    )
    digits = pc.if_else(is_valid, strings, None)
    for character in thousands_separator + _GROUPING_CHARACTERS:
        digits = pc.replace_substring(digits, character, "")
    return _cast_to_finite_floats(pc.replace_substring(digits, decimal_separator, "."))


def match_date_format(strings: Any) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(strings, _DATE_PATTERN))


def is_version_column(strings: pd.Series) -> bool:
    """Return whether `strings` are versions such as `1.2.10`.

    `strings` count as dates if all are valid day.month.year values with a two-digit year, and a day exceeds 12.
    """
    if strings.empty or not strings.str.fullmatch(r"(0|[1-9]\d?)\.(0|[1-9]\d?)\.\d{1,3}").all():
        return False
    parts = strings.str.split(".", expand=True)
    days, months = parts[0].astype(int), parts[1].astype(int)
    could_be_dates = days.between(1, 31).all() and months.between(1, 12).all() and (parts[2].str.len() == 2).all()
    return not (could_be_dates and days.max() > 12)


def parse_dates(strings: Any) -> dict[str, np.ndarray]:
    """Return the days since 1970-01-01 for each date order, with NaN where a string is not a date."""
    strings = pc.if_else(match_date_format(strings), strings, "")
    # Parse the date and the time separately: each part has few unique strings even if every timestamp is unique.
    time_suffix = rf"(?:,? +|T)(?P<clock>{_TIME_PATTERN})$"
    time_strings = pc.struct_field(pc.extract_regex(strings, time_suffix), "clock").fill_null("0:00")
    seconds = parse_times(time_strings)
    seconds[seconds > SECONDS_PER_DAY] = np.nan
    codes, days = pd.factorize(pc.replace_substring_regex(strings, time_suffix, "").to_pandas())
    unique_dates = pd.Series(days, dtype=object)
    return {
        order: (_parse_unix_seconds(unique_dates, order == "day-first")[codes] + seconds) / SECONDS_PER_DAY
        for order in ("day-first", "month-first")
    }


def parse_times(strings: Any) -> np.ndarray:
    """Return the seconds since midnight, with NaN where a string is not a time."""
    encoded = pc.dictionary_encode(pc.if_else(pc.match_substring_regex(strings, f"^{_TIME_PATTERN}$"), strings, ""))
    parts = pc.extract_regex(pc.utf8_lower(encoded.dictionary), _TIME_PARTS_PATTERN)
    hours, minutes, seconds = (
        pd.to_numeric(pc.struct_field(parts, name).to_pandas(), errors="coerce").to_numpy(float)
        for name in ("hours", "minutes", "seconds")
    )
    meridiem = pc.struct_field(parts, "half").fill_null("").to_numpy(zero_copy_only=False)
    hours = np.where(meridiem == "", hours, np.where(hours <= 12, hours % 12 + 12 * (meridiem == "p"), np.nan))
    return (3600 * hours + 60 * np.nan_to_num(minutes) + np.nan_to_num(seconds))[encoded.indices.to_numpy()]


def _parse_unix_seconds(unique_dates: pd.Series, day_first: bool) -> np.ndarray:
    # pandas swaps day and month if a value is invalid under `dayfirst`, so mask those values first.
    parts = unique_dates.str.extract(r"^(\d{1,2})[-/.](\d{1,2})[-/.]\d").astype("float64")
    candidates = unique_dates.where(~(parts[1 if day_first else 0] > 12) & (unique_dates != ""))
    is_year_last = parts[0].notna()
    seconds = np.full(len(unique_dates), np.nan)
    for mask, is_day_first in ((is_year_last, day_first), (~is_year_last, False)):
        strings = candidates[mask].dropna()
        if len(strings):
            seconds[strings.index] = to_unix_seconds(_parse_datetimes(strings, is_day_first))
    return seconds


def _parse_datetimes(strings: pd.Series, day_first: bool) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):
        date_format = guess_datetime_format(strings.iloc[0], dayfirst=day_first) or "mixed"
        times = pd.to_datetime(strings, format=date_format, dayfirst=day_first, errors="coerce", utc=True)
        # Fall back to format="mixed", which is 100 times slower, if `date_format` does not match all `strings`.
        if times.isna().any():
            times = pd.to_datetime(strings, format="mixed", dayfirst=day_first, errors="coerce", utc=True)
    return times


def to_unix_seconds(times: pd.Series) -> np.ndarray:
    """Return the seconds since 1970-01-01, after converting timezone-aware `times` to UTC."""
    timestamps = (times.dt.tz_convert(None) if times.dt.tz else times).to_numpy("datetime64[us]")
    return (timestamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def is_sentinel_date(days: np.ndarray) -> np.ndarray:
    return (days < _NON_SENTINEL_DAY_RANGE[0]) | (days > _NON_SENTINEL_DAY_RANGE[1])


def convert_numbers_to_dates(values: np.ndarray) -> np.ndarray:
    """Return the days since 1970-01-01, inferring the format of each value from its magnitude.

    The formats are years, spreadsheet serial dates, YYYYMMDD, Unix seconds and Unix milliseconds.
    """
    days = np.select(
        [(values > 2200) & (values < 3e6), (values >= 1e8) & (values < 1e10), (values >= 1e11) & (values < 1e13)],
        [values - _EXCEL_UNIX_EPOCH, values / SECONDS_PER_DAY, values / (1000 * SECONDS_PER_DAY)],
        np.nan,
    )
    for low, high, date_format in ((1000, 2200, "%Y"), (1e7, 1e8 - 1, "%Y%m%d")):
        mask = (values >= low) & (values <= high) & (values % 1 == 0)
        unique_values, inverse = np.unique(values[mask].astype(np.int64), return_inverse=True)
        times = pd.to_datetime(pd.Series(unique_values.astype(str)), format=date_format, errors="coerce")
        days[mask] = to_unix_seconds(times)[inverse] / SECONDS_PER_DAY
    return days
