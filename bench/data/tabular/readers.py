"""Reading a CSV, TSV, xlsx or Parquet file into a raw DataFrame that is indexed by line number."""

import csv
import itertools
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bench.data.names import normalize_column_name, normalize_name
from bench.data.tabular.delimited import (
    MAX_HEADER_SEARCH_ROWS,
    DelimitedFile,
    Row,
    count_matching_names,
    find_header_index,
    parse_column_names,
)
from bench.errors import BadInputError, format_truncated_list, make_unknown_name_error

MAX_FILE_BYTES = 4 * 10**9
STRING_DTYPE = pd.StringDtype("pyarrow")


def read_workbook(path: Path, expected: Collection[str]) -> tuple[list[Row], list[str]]:
    """Return the rows of the worksheet with the most `expected` names, and a note if there are several worksheets."""

    import openpyxl  # Imported lazily, because importing openpyxl is slow.

    def count_header_matches(sheet: Any) -> int:
        head_rows = itertools.islice(_iter_worksheet_rows(sheet), MAX_HEADER_SEARCH_ROWS)
        return max((count_matching_names(row.cells, expected) for row in head_rows), default=0)

    with path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = max(sheets, key=count_header_matches)
        notes = [f"Of the {len(sheets)} sheets in {path.name}, {sheet.title!r} was read."] if len(sheets) > 1 else []
        return list(_iter_worksheet_rows(sheet)), notes


def _iter_worksheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some xlsx writers store incorrect dimensions.
    return (Row(line, list(map(_format_workbook_cell, cells))) for line, cells in enumerate(sheet.iter_rows(), 1))


def _format_workbook_cell(cell: Any) -> str:
    """Format the value of `cell` as it would appear in a CSV file."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time):
        return value.isoformat()
    if cell.data_type == "n":
        number_format = cell.number_format or ""
        # A quoted or escaped % is a literal and does not scale the value.
        if "%" in number_format and '"%' not in number_format and "\\%" not in number_format:
            return f"{100 * value:.13g}%"
        if set(number_format) == {"0"} and isinstance(value, int):  # Preserve the leading zeros of a code.
            return f"{value:0{len(number_format)}}"
    return str(value).strip()


@dataclass(frozen=True)
class RawTable:
    path: Path
    # The cells as stripped strings, with "" for an empty cell. Numeric and date columns of a Parquet file or a
    # DataFrame keep their dtypes.
    frame: pd.DataFrame
    delimiter: str | None = None
    # The 1-based number of each row of `frame` below the header, counting skipped rows. None if no row was skipped.
    row_numbers: np.ndarray | None = None
    categorical_columns: Collection[str] = ()  # The columns with a categorical dtype in the source.
    notes: list[str] = field(default_factory=list)  # Messages about skipped lines and worksheets.

    @cached_property
    def _columns_by_key(self) -> dict[str, list[str]]:
        columns_by_key = defaultdict(list)
        for name in self.frame:
            columns_by_key[normalize_column_name(name)].append(name)
        return dict(columns_by_key)

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring case and word separators, or None if there is none."""
        if name in self.frame:
            return name
        candidates = self._columns_by_key.get(normalize_column_name(name), [])
        return min(candidates, key=lambda candidate: normalize_name(candidate) != normalize_name(name), default=None)

    def require_column(self, name: str, hint: str = "") -> str:
        column_name = self.find_column(name)
        if column_name is None:
            raise make_unknown_name_error(f"column of {self.path}:", name, self.frame.columns, hint)
        return column_name

    def format_location(self, line: Any) -> str:
        return f"{self.path}, {'line' if self.delimiter else 'row'} {line}"


def read_raw_table(path: Path, expected: Collection[str], encoding: str | None = None) -> RawTable:
    """Read the table at `path`. The header is the row with the most `expected` names; titles above it are skipped."""
    try:
        if (file_bytes := path.stat().st_size) > MAX_FILE_BYTES:
            raise BadInputError(
                f"{path} has {file_bytes:,} bytes, which exceeds the {MAX_FILE_BYTES // 10**9} GB limit for a table. "
                "Pass a file with a sample of the rows."
            )
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return convert_frame_to_raw_table(pd.read_parquet(path), path)
            case ".xlsx" | ".xlsm":
                return _read_xlsx_table(path, expected)
            case ".xls" | ".ods" | ".json" | ".zip" | ".gz" | ".npy" | ".png" | ".jpg":
                raise BadInputError(
                    f"{path}: unsupported table format {path.suffix!r}; expected CSV, TSV, xlsx or Parquet. "
                    "Save the table in one of those formats."
                )
        delimited_file = DelimitedFile(path, encoding)
        header_index = find_header_index(path, delimited_file.head_rows, expected)
        columns, lines = delimited_file.read_columns(delimited_file.head_rows[header_index])
        return _build_raw_table(
            path, delimited_file.head_rows[: header_index + 1], columns, lines, delimited_file.delimiter, []
        )
    except (OSError, KeyError, csv.Error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise BadInputError(
            f"Cannot read {path}: {error}. Expected a readable CSV, TSV, xlsx or Parquet table. "
            f"Check that its format matches its extension {path.suffix!r}."
        ) from error


def read_header_names(path: Path, expected: Collection[str]) -> set[str]:
    """Return the normalized names in the header that best matches `expected`, or an empty set for a non-text file."""
    try:
        head_rows = DelimitedFile(path, "latin_1").head_rows
        return set(map(normalize_name, head_rows[find_header_index(path, head_rows, expected)].cells))
    except (BadInputError, csv.Error):
        return set()


def _read_xlsx_table(path: Path, expected: Collection[str]) -> RawTable:
    rows, notes = read_workbook(path, expected)
    head_rows = [row for row in rows if any(row.cells)][:MAX_HEADER_SEARCH_ROWS]
    header_index = find_header_index(path, head_rows, expected)
    width = len(head_rows[header_index].cells)
    body = rows[head_rows[header_index].line :]
    if overlong_row := next((row for row in body if any(row.cells[width:])), None):
        cell_count = max(number for number, cell in enumerate(overlong_row.cells, 1) if cell)
        raise BadInputError(
            f"{path}, row {overlong_row.line}: got {cell_count:,} cells; expected at most {width:,}, "
            "the number of header columns. Correct that row."
        )
    padded = [row.cells + [""] * (width - len(row.cells)) for row in body]
    columns = [pa.array([cells[index] for cells in padded], pa.large_string()) for index in range(width)]
    return _build_raw_table(
        path, head_rows[: header_index + 1], columns, np.array([row.line for row in body]), None, notes
    )


def _build_raw_table(
    path: Path, head: list[Row], columns: list[Any], lines: np.ndarray, delimiter: str | None, notes: list[str]
) -> RawTable:
    """Build a `RawTable` without blank rows and repeated headers. `head` contains the title rows and the header."""
    *titles, header = head
    names = parse_column_names(path, header.cells)
    frame = pd.DataFrame(
        dict(zip(names, (pd.array(column, STRING_DTYPE) for column in columns), strict=True)), lines, copy=False
    )
    repeated_headers = _find_equal_rows(frame, header.cells)  # Concatenated files repeat their header.
    skipped_rows = np.concatenate([_find_equal_rows(frame, [""] * len(names)), repeated_headers])
    for description, line_numbers in {
        "titles": [row.line for row in titles],
        "repeated headers": lines[repeated_headers],
    }.items():
        if len(line_numbers):
            notes.append(
                f"Lines of {path.name} that were read as {description}: "
                f"{format_truncated_list(list(map(str, line_numbers)), 10)}."
            )
    if len(skipped_rows) == len(frame):
        raise BadInputError(f"{path} has a header on line {header.line} but no rows; expected at least 1 data row.")
    if not len(skipped_rows):
        return RawTable(path, frame, delimiter, notes=notes)
    data_rows = np.delete(np.arange(len(frame)), skipped_rows)
    # If only trailing rows are skipped, slice `frame` to avoid a copy.
    skips_only_tail = data_rows[-1] == len(data_rows) - 1
    return RawTable(
        path,
        frame.iloc[: len(data_rows)] if skips_only_tail else frame.iloc[data_rows],
        delimiter,
        data_rows + 1,
        notes=notes,
    )


def _find_equal_rows(frame: pd.DataFrame, values: list[str]) -> np.ndarray:
    rows = np.flatnonzero(frame.iloc[:, 0] == values[0])
    for index, value in enumerate(values[1:], 1):
        if not len(rows):
            break
        rows = rows[(frame.iloc[:, index].iloc[rows] == value).to_numpy(bool)]
    return rows


def convert_frame_to_raw_table(frame: pd.DataFrame, path: Path) -> RawTable:
    """Convert `frame`, preserving numeric and date dtypes. `path` identifies the table in messages."""
    is_new_column = frame.index.name is not None and frame.index.name not in frame
    frame = frame.reset_index(drop=not is_new_column)
    frame.columns = parse_column_names(path, list(map(str, frame.columns)))
    frame.index += 1
    if frame.empty:
        empty_axis = "columns" if len(frame) else "rows"
        raise BadInputError(
            f"{path} contains no {empty_axis}: got shape {frame.shape}; expected at least 1 row and 1 column."
        )
    categorical = set(frame.select_dtypes("category"))
    for name in frame.select_dtypes("timedelta"):
        frame[name] = frame[name].dt.total_seconds()
    for name in frame.columns.difference(frame.select_dtypes(["number", "datetime", "datetimetz"]).columns):
        frame[name] = frame[name].astype(STRING_DTYPE).fillna("").str.strip()
    return RawTable(path, frame, categorical_columns=categorical)
