"""Reading delimited text with pyarrow, and detecting the header row of a table."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bench.data.names import normalize_column_name
from bench.errors import BadInputError, format_truncated_list, make_unknown_name_error

MAX_COLUMNS = 10_000
MAX_HEADER_SEARCH_ROWS = 50
_NUMBER_PATTERN = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?")
_MIN_FLOAT_SEQUENCE_LENGTH = 5

_MAX_HEAD_LINES = 4 * MAX_HEADER_SEARCH_ROWS
_BLOCK_BYTES = 1 << 23  # The block size of pyarrow's CSV reader, which also limits the size of a row.


class Row(NamedTuple):
    line: int  # The number of the line on which the row ends.
    cells: list[str]  # The row's fields, without leading and trailing whitespace.


def count_matching_names(cells: list[str], expected: Collection[str]) -> int:
    return len(set(map(normalize_column_name, cells)) & set(map(normalize_column_name, expected)))


def find_header_index(path: Path, head_rows: list[Row], expected: Collection[str]) -> int:
    """Return the index of the header in `head_rows`, the first non-blank rows of the file.

    The header is the row that matches the most `expected` names. The rows above it are titles.
    """
    if not head_rows:
        raise BadInputError(f"{path} is empty: got 0 non-blank rows; expected a header and at least 1 data row.")
    names = _find_candidate_names(head_rows)
    match_counts = [count_matching_names(row.cells, expected) for row in head_rows]
    header_index = max(range(len(head_rows)), key=lambda index: (match_counts[index], len(names[index])))
    if expected and not match_counts[header_index]:
        if max(map(len, names)) < 2:
            header_index = max(range(len(head_rows)), key=lambda index: len(head_rows[index].cells))
        _validate_header_row(path, head_rows[header_index], names[header_index])
        raise make_unknown_name_error(f"column of {path}:", next(iter(expected)), head_rows[header_index].cells)
    header_index = next(
        index
        for index in range(header_index + 1)
        if index == header_index or _is_header_of(head_rows[index], head_rows[header_index], expected)
    )
    if match_counts[header_index] < 2 and not count_matching_names(names[header_index], expected):
        _validate_header_row(path, head_rows[header_index], names[header_index])
    _validate_title_rows(path, head_rows, header_index)
    return header_index


def _find_candidate_names(head_rows: list[Row]) -> list[list[str]]:
    """Return each row's possible column names: the non-numeric cells that are unique in their column."""
    # Count duplicate rows once, because concatenated files repeat their header.
    unique_rows = dict.fromkeys(tuple(row.cells) for row in head_rows)
    cell_counts = Counter(indexed_cell for cells in unique_rows for indexed_cell in enumerate(cells))
    return [
        [cell for index, cell in enumerate(row.cells) if _is_text_cell(cell) and cell_counts[index, cell] == 1]
        for row in head_rows
    ]


def _is_header_of(earlier_row: Row, row: Row, expected: Collection[str]) -> bool:
    """Return whether `row` only repeats a name in `earlier_row` as a value, such as class `fraud` in column `fraud`."""
    shared = [first for first, second in zip(earlier_row.cells, row.cells, strict=False) if first == second]
    return _count_nonempty_cells(earlier_row) >= max(_count_nonempty_cells(row) - 1, 3) and 0 < count_matching_names(
        shared, expected
    ) == count_matching_names(row.cells, expected)


def _is_text_cell(cell: str) -> bool:
    return bool(cell) and not _NUMBER_PATTERN.fullmatch(cell)


def _count_nonempty_cells(row: Row) -> int:
    return sum(map(bool, row.cells))


def _validate_header_row(path: Path, row: Row, names: list[str]) -> None:
    numbers = [cell for cell in row.cells if _NUMBER_PATTERN.fullmatch(cell)]
    if 2 * len(names) < _count_nonempty_cells(row) and not _is_monotonic_sequence(numbers):
        raise BadInputError(
            f"{path} has no header: line {row.line} contains data ({format_truncated_list(row.cells, 6)}). "
            f"Got {len(names):,} unique non-numeric names in {_count_nonempty_cells(row):,} non-empty cells; "
            "expected at least half of the cells to be names. Add a first line with the column names."
        )


def _is_monotonic_sequence(numbers: list[str]) -> bool:
    """Return whether `numbers` are a sequence of valid column names, such as indices, years or wavelengths."""
    values = pd.to_numeric(np.array([number.replace(",", ".") for number in numbers], object), errors="coerce")
    differences = np.diff(values)
    is_monotonic = len(differences) > 0 and ((differences > 0).all() or (differences < 0).all())
    return bool(is_monotonic and (len(values) >= _MIN_FLOAT_SEQUENCE_LENGTH or not (values % 1).any()))


def _validate_title_rows(path: Path, head_rows: list[Row], header_index: int) -> None:
    def classify_cells(row: Row) -> list[bool | None]:
        return [_is_text_cell(cell) if cell else None for cell in row.cells]

    data_patterns = [classify_cells(row) for row in head_rows[header_index + 1 :] if _count_nonempty_cells(row) > 2]
    for row in head_rows[:header_index]:
        if classify_cells(row) in data_patterns and False in classify_cells(row):
            raise BadInputError(
                f"{path}, line {row.line} contains data, but the header is on line {head_rows[header_index].line}; "
                f"expected only titles above the header, got {format_truncated_list(row.cells, 6)}. "
                "Move the header to the top."
            )


def parse_column_names(path: Path, header: list[str]) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise BadInputError(
            f"{path} has {len(header):,} columns; the maximum is {MAX_COLUMNS:,}. "
            f"Remove at least {len(header) - MAX_COLUMNS:,} of the columns."
        )
    names = pd.Index([cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(header)])
    if names.has_duplicates:
        raise BadInputError(
            f"{path} has two columns named {names[names.duplicated()][0]!r}; expected unique column names. "
            "Rename the duplicate column."
        )
    return list(names)


class DelimitedFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.content = _read_as_utf8(path, encoding)
        self._head_lines = list(itertools.islice(io.BytesIO(self.content), _MAX_HEAD_LINES))
        self.delimiter = _detect_delimiter([line.decode() for line in self._head_lines if line.strip()])
        reader = self._make_csv_reader(map(bytes.decode, self._head_lines))
        rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        self.head_rows = list(itertools.islice((row for row in rows if any(row.cells)), MAX_HEADER_SEARCH_ROWS))

    def _make_csv_reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)

    def read_columns(self, header: Row) -> tuple[list[pa.ChunkedArray], np.ndarray]:
        """Return the columns below `header` and the first line number of each row.

        A blank line becomes a row of empty strings.
        """
        offset = sum(map(len, self._head_lines[: header.line]))
        width = len(header.cells)
        if offset == len(self.content):
            return [pa.chunked_array([], pa.large_string())] * width, np.array([], int)
        width_counts = Counter(len(row.cells) for row in self.head_rows if row.line > header.line)
        common_width = next(
            (size for size, _ in width_counts.most_common() if size >= _find_last_named_column(header)), width
        )
        try:
            table, irregular_rows = self._parse_rows(offset, common_width)
        except pa.ArrowInvalid:
            # If an unclosed quote caused the ArrowInvalid, `_find_row_start_lines` raises an error with its line.
            self._find_row_start_lines(offset, header)
            raise
        row_count = len(table) + len(irregular_rows)
        has_line_breaks = row_count != self.content.count(b"\n", offset)
        lines = (
            self._find_row_start_lines(offset, header) if has_line_breaks else header.line + 1 + np.arange(row_count)
        )
        if len(lines) != row_count:
            raise BadInputError(
                f"{self.path} has unescaped quotes in its fields, so the row boundaries are ambiguous: pyarrow parsed "
                f"{row_count:,} rows and the csv module {len(lines):,}; expected equal counts. "
                'Export the file again, with each quote inside a field escaped as "".'
            )
        if irregular_rows:
            resized_rows = {
                row: self._resize_row(text, int(lines[row]), header, common_width)
                for row, text in irregular_rows.items()
            }
            table = _insert_rows(table, resized_rows)
        columns = table.columns
        del table
        # Replace one column at a time, to avoid a second copy of the table in memory.
        for index, column in enumerate(columns):
            columns[index] = _strip_whitespace(column)
        if has_line_breaks:
            self._check_merged_rows(columns, lines)
        for index in range(width, common_width):
            if (row := pc.index(pc.not_equal(columns[index], ""), True).as_py()) >= 0:
                raise self._make_field_count_error(lines[row], index + 1, header)
        empty_column = (
            pa.chunked_array([pa.repeat(pa.scalar("", pa.large_string()), row_count)]) if width > common_width else None
        )
        return columns[:width] + [empty_column] * (width - common_width), lines

    def _parse_rows(self, offset: int, width: int) -> tuple[pa.Table, dict[int, str]]:
        """Return a table of the rows that have `width` fields, and the text of the other rows by row index."""
        irregular_rows = {}

        def handle_invalid_row(row: pa.csv.InvalidRow) -> str:
            irregular_rows[row.number - 1] = row.text
            return "skip"

        names = list(map(str, range(width)))
        table = pa.csv.read_csv(
            pa.py_buffer(self.content).slice(offset),
            # pyarrow reports the number of an invalid row only with use_threads=False.
            pa.csv.ReadOptions(use_threads=False, column_names=names, block_size=_BLOCK_BYTES),
            pa.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
        return table, irregular_rows

    def _resize_row(self, text: str, line: int, header: Row, width: int) -> list[str]:
        """Pad or truncate a row to `width` fields. Only empty fields and unnamed columns may differ from `header`."""
        cells: list[str] = next(self._make_csv_reader(io.StringIO(text)), [])
        is_too_short = len(cells) < _find_last_named_column(header) and "".join(cells).strip()
        if is_too_short or "".join(cells[min(width, len(header.cells)) :]).strip():
            raise self._make_field_count_error(line, len(cells), header)
        return cells[:width] + [""] * (width - len(cells))

    def _make_field_count_error(self, line: int, field_count: int, header: Row) -> BadInputError:
        return BadInputError(
            f"{self.path}, line {line}: {field_count} field{'s' * (field_count != 1)}, "
            f"but the header has {_find_last_named_column(header)}; expected one field per column, "
            f"delimited by {self.delimiter!r}. Correct that line."
        )

    def _find_row_start_lines(self, offset: int, header: Row) -> np.ndarray:
        """Return the first line number of each row, for text in which a row can span several lines."""
        body = io.BytesIO(self.content)
        body.seek(offset)
        reader = self._make_csv_reader(map(bytes.decode, body), strict=True)
        lines: list[int] = []
        while True:
            first_line = reader.line_num + 1
            try:
                next(reader)
            except StopIteration:
                return header.line + np.array(lines)
            except csv.Error:
                if reader.line_num > first_line:  # An unmatched quote within a single line drops no rows.
                    raise self._make_unclosed_quote_error(header.line + first_line) from None
            lines.append(first_line)

    def _check_merged_rows(self, columns: list[pa.ChunkedArray], lines: np.ndarray) -> None:
        """Raise BadInputError if two unmatched quotes merged several rows into one cell, which is still valid CSV."""
        for column in columns:
            newline_counts = pc.count_substring(column, "\n").to_numpy()
            rows = np.flatnonzero(newline_counts)
            delimiter_counts = pc.count_substring(column.take(rows), self.delimiter).to_numpy()
            if len(rows) and len(columns) > 2 and (delimiter_counts == newline_counts[rows] * (len(columns) - 1)).all():
                raise self._make_unclosed_quote_error(lines[rows[0]])

    def _make_unclosed_quote_error(self, line: int) -> BadInputError:
        return BadInputError(
            f"{self.path}, line {line}: a quote is not closed, so later rows cannot be parsed; "
            'expected a closing " at the end of the field. Close or remove the quote.'
        )


def _read_as_utf8(path: Path, encoding: str | None) -> bytes:
    """Return the content of `path` as UTF-8, with every line terminated by a line feed."""
    candidates = ["utf_8", "utf_16", *filter(None, [encoding])]
    decodings = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=candidates, threshold=10)
    # Prefer UTF-8, because text in another encoding is almost never valid UTF-8.
    decoded = min(decodings, key=lambda decoding: "utf_8" not in decoding.could_be_from_charset, default=None)
    if decoded is None:
        raise BadInputError(
            f"{path} is not valid {encoding or 'UTF-8 or UTF-16'}, and its encoding cannot be detected. "
            "Specify it with --encoding: cp1252 (Western European), cp1251 (Cyrillic), cp932 (Japanese), "
            "cp936 (Chinese) or another."
        )
    content = str(decoded).encode()
    if b"\0\0\0" in content[:1000]:
        raise BadInputError(
            f"{path} is not a text file: it starts with {content[:16]!r} and contains consecutive NUL bytes. "
            "Expected CSV or TSV text, or a table with the extension .xlsx or .parquet."
        )
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def _detect_delimiter(lines: list[str]) -> str:
    # Use the second half of `lines`, because a title line can cause a wrong detection.
    later_lines = "".join(lines[len(lines) // 2 :][:MAX_HEADER_SEARCH_ROWS])
    dialect = clevercsv.Detector().detect(later_lines[-20_000:], delimiters=list(",;\t|"))
    return (dialect and dialect.delimiter) or ","


def _find_last_named_column(header: Row) -> int:
    """Return the 1-based number of the last column that has a name in `header`."""
    return max(number for number, cell in enumerate(header.cells, 1) if cell)


def _insert_rows(table: pa.Table, rows: dict[int, list[str]]) -> pa.Table:
    """Return `table` with `rows` inserted. Each key of `rows` is the index of that row in the result."""
    is_new = np.zeros(len(table) + len(rows), bool)
    is_new[list(rows)] = True
    new_rows = pa.table([list(cells) for cells in zip(*rows.values(), strict=True)], table.schema)
    return pa.concat_tables([table, new_rows]).take(is_new.argsort(kind="stable").argsort())


def _strip_whitespace(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # As int8, every byte of a whitespace character is <= ord(" "). Numeric columns contain no such byte.
    contents = (np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in column.chunks)
    if all(content.min(initial=127) > ord(" ") for content in contents):
        return column
    stripped = pc.utf8_trim_whitespace(column)
    if stripped.nbytes == column.nbytes:
        return column
    # pyarrow parses a quote that follows a space as a literal character.
    is_quoted = pc.match_substring_regex(column, r'^ +".*" *$')
    if not pc.any(is_quoted).as_py():
        return stripped
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(stripped, 1, -1), '""', '"')
    return pc.if_else(is_quoted, pc.utf8_trim_whitespace(unquoted), stripped)
