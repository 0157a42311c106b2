"""The run directory: its file names, atomic writes and locking."""

import csv
import io
import itertools
import os
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from bench.errors import BadInputError, BenchError, format_truncated_list

if TYPE_CHECKING:
    import numpy as np

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
SUMMARY_FILE = "summary.csv"
THROUGHPUT_FILE = "throughput.csv"
SIZES_FILE = "sizes.csv"
LAYERS_FILE = "layers.csv"
STAGES_FILE = "stages.csv"
BASELINES_FILE = "baselines.csv"
TUNING_FILE = "tuning.csv"
LOCK_FILE = ".lock"
CHECKPOINTS_DIRECTORY = "checkpoints"
SAMPLES_DIRECTORY = "samples"
JOURNAL_DIRECTORY = "journal"
RESUME_DIRECTORY = "resume"
# The `history` command writes HISTORY_REPORT_FILE and HISTORY_CSV_FILE to a directory that is not a run.
HISTORY_REPORT_FILE = "history.html"
HISTORY_CSV_FILE = "history.csv"
_RUN_FILES = (
    RESULTS_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    THROUGHPUT_FILE,
    SIZES_FILE,
    LAYERS_FILE,
    STAGES_FILE,
    BASELINES_FILE,
    TUNING_FILE,
    LOCK_FILE,
)
_RUN_SUBDIRECTORIES = (CHECKPOINTS_DIRECTORY, SAMPLES_DIRECTORY, JOURNAL_DIRECTORY, RESUME_DIRECTORY)

_PARTIAL_FILE_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial")
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")


def get_checkpoint_path(run_directory: Path, trial_name: str) -> Path:
    return run_directory / CHECKPOINTS_DIRECTORY / f"{trial_name}.safetensors"


def get_predictions_path(run_directory: Path, trial_name: str) -> Path:
    return run_directory / SAMPLES_DIRECTORY / f"{trial_name}.npz"


def get_thumbnails_path(run_directory: Path) -> Path:
    return run_directory / SAMPLES_DIRECTORY / "thumbnails.npz"


def get_resume_path(run_directory: Path, trial_name: str) -> Path:
    return run_directory / RESUME_DIRECTORY / f"{trial_name}.safetensors"


def resolve_run_directory(run: Path | str) -> Path:
    """Return the run directory for `run`, which is the path of that directory or of its results.json."""
    path = Path(run).expanduser()
    return path.parent if path.name == RESULTS_FILE else path


def find_owning_run_directory(path: Path) -> Path | None:
    """Return the run directory that reserves `path` for one of its files, existing or not, or None."""
    # Compare in lowercase, because file names are case-insensitive on macOS and Windows.
    if path.name.lower() in (*_RUN_FILES, *_RUN_SUBDIRECTORIES) and _is_run_directory(path.parent):
        return path.parent
    if path.parent.name.lower() in _RUN_SUBDIRECTORIES and _is_run_directory(path.parent.parent):
        return path.parent.parent
    return None


def _is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a results.json with a `format_version`. Other tools use the same file name."""
    results_path = directory / RESULTS_FILE
    return results_path.is_file() and b'"format_version"' in results_path.read_bytes()


class WriteError(BenchError):
    """A result could not be written. The run stops, because further results would be lost."""


def write_atomically(path: Path, content: bytes | str) -> None:
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror}. Earlier results are unaffected; "
            "free disk space or choose another output path, then repeat the command."
        ) from error


def is_partial_file(path: Path) -> bool:
    """Return whether `path` is a temporary file left by an interrupted `write_atomically`."""
    return bool(_PARTIAL_FILE_PATTERN.fullmatch(path.name))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)
    write_atomically(path, buffer.getvalue())


def _escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet application would evaluate it as a formula."""
    if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) and not _NUMBER_PATTERN.fullmatch(cell):
        return f"'{cell}"
    return cell


def write_arrays(path: Path, **arrays: "np.ndarray") -> None:
    import numpy as np  # Imported lazily, so that a command starts its fork server before any slow import.

    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue())


def read_arrays(path: Path) -> dict[str, "np.ndarray"]:
    """Return the arrays in `path` by name, or an empty dict if the file is missing or corrupt."""
    import numpy as np

    try:
        with np.load(path) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return {}


@contextmanager
def acquire_run_directory(output_directory: Path | None, label: str) -> Iterator[Path]:
    """Create, lock and yield the run directory. On exit, remove a newly created directory that has no results."""
    with _convert_directory_errors(output_directory):
        is_new = output_directory is None or not output_directory.exists()
        directory = output_directory or _create_timestamped_directory(label)
        lock = _lock_directory(directory)
    try:
        for partial_file in filter(is_partial_file, directory.rglob(".*")):
            partial_file.unlink()
        yield directory
    finally:
        lock.release()
        if is_new and not (directory / RESULTS_FILE).exists():
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def open_history_directory(output_directory: Path | None) -> Iterator[Path]:
    """Yield a directory that is new, empty or contains only history outputs. On exit, remove it if it is empty."""
    with _convert_directory_errors(output_directory):
        directory = output_directory or _create_timestamped_directory("history")
        directory.mkdir(parents=True, exist_ok=True)
        if other_names := {path.name for path in directory.iterdir()} - {HISTORY_REPORT_FILE, HISTORY_CSV_FILE}:
            raise BadInputError(
                f"{directory} contains files that are not history outputs "
                f"({format_truncated_list(sorted(other_names), 3)}); expected only {HISTORY_REPORT_FILE} and "
                f"{HISTORY_CSV_FILE}. Pass a new or empty directory as --out."
            )
    try:
        yield directory
    finally:
        with suppress(OSError):
            directory.rmdir()


@contextmanager
def _convert_directory_errors(output_directory: Path | None) -> Iterator[None]:
    """Convert a lock timeout or an OSError on `output_directory` to BadInputError."""
    try:
        yield
    except Timeout as error:
        raise BadInputError(
            f"Another process is using {output_directory}: it holds the lock on {LOCK_FILE}. "
            "Wait for it to exit, or pass another --out."
        ) from error
    except OSError as error:
        raise BadInputError(
            f"Cannot write to {output_directory or 'reports/'}: {error.strerror}. Pass a writable directory as --out."
        ) from error


def _lock_directory(directory: Path) -> FileLock:
    directory.mkdir(parents=True, exist_ok=True)
    file_names = [path.name for path in directory.iterdir() if path.name != LOCK_FILE and not is_partial_file(path)]
    if file_names and not (directory / RESULTS_FILE).exists():
        raise BadInputError(
            f"{directory} contains files that are not a run ({format_truncated_list(sorted(file_names), 3)}), "
            f"and no {RESULTS_FILE}. Pass a new or empty directory as --out."
        )
    lock = FileLock(directory / LOCK_FILE)
    lock.acquire(blocking=False)
    return lock


def _create_timestamped_directory(label: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    Path("reports").mkdir(exist_ok=True)
    names = itertools.chain([stem], (f"{stem}-{suffix}" for suffix in itertools.count(1)))
    while True:
        directory = Path("reports", next(names))
        with suppress(FileExistsError):
            directory.mkdir()
            return directory
