"""Files that `--out` and `--markdown` name: overwrite protection, and writing predictions."""

import codecs
import io
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.analysis.frames import Run
from bench.data.names import normalize_name
from bench.errors import BadInputError
from bench.storage.data_info import DataInfo
from bench.storage.run_directory import REPORT_FILE, find_owning_run_directory, write_atomically, write_csv

if TYPE_CHECKING:
    import pandas as pd


_TEXT_DETECTION_BYTES = 8192
_REPORT_SIGNATURE = b"Measured by mlp-cnn-bench"

_SIGNATURE = "mlp-cnn-bench predictions"
_PARQUET_SUFFIXES = (".parquet", ".pq")
_MAX_XLSX_ROWS, _MAX_XLSX_COLUMNS = 1_048_576, 16_384
_MAX_XLSX_DIGITS = 15  # An xlsx number has this many significant digits, so longer integers are stored as text.


def validate_output_path(output_path: Path, option: str, runs: Sequence[Run], input_paths: Sequence[Path] = ()) -> None:
    """Raise BadInputError if `output_path` is an input, a run's training data or a file of a run directory."""
    if description := _describe_protected_file(output_path, runs, input_paths):
        raise _make_overwrite_error(output_path, option, description)


def validate_report_path(output_path: Path, runs: Sequence[Run]) -> None:
    """Raise BadInputError if writing a report to `output_path` would overwrite a protected file.

    A report may replace an earlier merged report or, if `runs` has a single run, that run's report.
    """
    if len(runs) == 1 and output_path.resolve() == (runs[0].folder / REPORT_FILE).resolve():
        return
    validate_output_path(output_path, "--out", runs)
    if output_path.exists() and output_path.stat().st_size and _REPORT_SIGNATURE not in output_path.read_bytes():
        raise _make_overwrite_error(output_path, "--out", "an existing file that `report` did not write")


def _make_overwrite_error(output_path: Path, option: str, description: str) -> BadInputError:
    return BadInputError(f"{option} {output_path} is {description}. It was not modified; specify another file.")


def _describe_protected_file(output_path: Path, runs: Sequence[Run], input_paths: Sequence[Path]) -> str | None:
    """Return a description of `output_path` if it must not be overwritten, and otherwise None."""
    try:
        if run_directory := find_owning_run_directory(output_path.resolve()):
            return f"one of the files of the run in {run_directory}"
        if not output_path.exists():
            return None
        if not output_path.is_file():
            return f"{'a directory' if output_path.is_dir() else 'a special file'}, not a regular file"
        if any(path.exists() and output_path.samefile(path) for path in input_paths):
            return "the input"
        if is_prediction_file(output_path):
            return None
        # Detect data by content, because the file may have been moved or copied since the run.
        if output_path.suffix.lower() == ".py" or not _is_utf8_text(output_path):
            file_type = "Python source code" if output_path.suffix.lower() == ".py" else "binary or non-UTF-8 data"
            return f"{file_type}, not an earlier output"
        if any(_is_training_table(output_path, info) for run in runs for info in run.results.datasets.values()):
            return "the training data, or a table with its target column and at least half of its feature columns"
    except OSError as error:
        return f"a file that cannot be read ({error.strerror})"
    return None


def _is_utf8_text(path: Path) -> bool:
    """Return whether `path` starts with UTF-8 text.

    All outputs except prediction files are UTF-8. Images, Parquet files, workbooks and archives are not.
    """
    with path.open("rb") as file:
        prefix = file.read(_TEXT_DETECTION_BYTES)
    try:
        # The incremental decoder accepts a multibyte character that is truncated at the end.
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(prefix)
    except UnicodeDecodeError:
        return False


def _is_training_table(path: Path, info: DataInfo) -> bool:
    if not info.target:
        return False
    from bench.data.tabular.readers import (
        read_header_names,  # Imported lazily, because `compare` must not import pandas.
    )

    features = [column.name for column in info.columns if column.is_feature]
    header = read_header_names(path, [info.target, *features])
    common_features = [name for name in features if normalize_name(name) in header]
    # Matching half of the feature columns suffices, because the table may have been edited since the run.
    return normalize_name(info.target) in header and 2 * len(common_features) >= len(features)


def write_predictions(path: Path, frame: "pd.DataFrame") -> None:
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        write_atomically(path, _serialize_parquet(frame))
    elif path.suffix.lower() == ".xlsx":
        write_atomically(path, _serialize_xlsx(frame))
    else:
        filled_frame = frame.astype(object).where(frame.notna(), "") if frame.isna().any(axis=None) else frame
        write_csv(path, list(frame.columns), filled_frame.itertuples(index=False))


def is_prediction_file(path: Path) -> bool:
    """Return whether `path` is an unmodified Parquet or xlsx output of `write_predictions`.

    A spreadsheet application overwrites the signature when it saves the file.
    """
    try:
        if path.suffix.lower() in _PARQUET_SUFFIXES:
            import pyarrow.parquet

            return _SIGNATURE.encode() in (pyarrow.parquet.read_schema(path).metadata or {})
        if path.suffix.lower() == ".xlsx":
            with zipfile.ZipFile(path) as archive:
                return f"{_SIGNATURE}</cp:lastModifiedBy>".encode() in archive.read("docProps/core.xml")
    except (ValueError, KeyError, zipfile.BadZipFile):
        pass
    return False


def _serialize_parquet(frame: "pd.DataFrame") -> bytes:
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.Table.from_pandas(frame, preserve_index=False)
    content = io.BytesIO()
    pyarrow.parquet.write_table(table.replace_schema_metadata({_SIGNATURE: ""}), content)
    return content.getvalue()


def _serialize_xlsx(frame: "pd.DataFrame") -> bytes:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(frame) >= _MAX_XLSX_ROWS or frame.shape[1] > _MAX_XLSX_COLUMNS:
        raise BadInputError(
            f"--out: {len(frame):,} rows of {frame.shape[1]:,} columns exceed the xlsx worksheet limit of "
            f"{_MAX_XLSX_ROWS - 1:,} data rows and {_MAX_XLSX_COLUMNS:,} columns. Write Parquet or CSV."
        )
    rows: list[Iterable[Any]] = [frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]
    for value in (value for row in rows for value in row if isinstance(value, str)):
        if ILLEGAL_CHARACTERS_RE.search(value):
            raise BadInputError(
                "--out: an xlsx file cannot store control characters other than tab, line feed and carriage return; "
                f"got {value[:200]!r}. Write Parquet or CSV."
            )
    workbook = openpyxl.Workbook(write_only=True)
    workbook.properties.lastModifiedBy = _SIGNATURE
    worksheet = workbook.create_sheet("Predictions")

    def create_cell(value: Any) -> Any:
        would_be_rounded = isinstance(value, int) and abs(value) >= 10**_MAX_XLSX_DIGITS
        if not (isinstance(value, str) or would_be_rounded):
            return value
        text_cell = WriteOnlyCell(worksheet, str(value))
        text_cell.data_type = "s"  # Force the string type; otherwise `=1+1` is stored as a formula.
        return text_cell

    for row in rows:
        worksheet.append(list(map(create_cell, row)))
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()
