"""Exceptions that are shown to the user, and the formatting of messages."""

import difflib
import textwrap
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parent)
_INTERNAL_FRAME_MARKERS = (
    "<frozen",
    str(Path("importlib", "__init__.py")),
    str(Path("torch", "nn", "modules", "module.py")),
)

TERMINAL_WIDTH = 100


class BenchError(Exception):
    """The base class of the errors raised when a requested operation cannot be completed.

    Attributes:
        exit_status: The exit status of the command line for this error, 1.
    """

    exit_status = 1


class BadInputError(BenchError):
    """An option or input file is invalid. The message states the cause and how to fix it.

    Attributes:
        exit_status: The exit status of the command line for this error, 2.
    """

    exit_status = 2


class ModelError(BadInputError):
    """One model cannot be imported, built or run. The run continues with the other models."""


class ModelChangedError(BadInputError):
    """A model's outputs differ from those of a stored run. The message is a clause that describes the difference."""


class DataWarning(UserWarning):
    """Prediction succeeded, but the input samples or the model's code may differ from those used in training."""


class DataUnavailableError(BenchError):
    """A built-in dataset is neither on disk nor downloadable."""


class UnsupportedError(BenchError):
    """The hardware or model does not support an operation. It is recorded as unsupported, not as a failure."""


class OptimizedModeError(BenchError):
    """An optimized mode's results do not match those of the eager reference implementation."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str], hint: str = "") -> BadInputError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest matches."""
    names = list(valid_names)
    close_matches = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.6)
    parts = [f"Unknown {category} {name!r}."]
    if close_matches:
        parts.append(f"Did you mean {', '.join(close_matches)}?")
    if len(names) <= 40:
        parts.append(f"Choose from: {', '.join(names)}.")
    return BadInputError(" ".join([*parts, hint]).strip())


def format_truncated_list(names: Sequence[str], max_items: int) -> str:
    """Join the first `max_items` of `names` with commas, and append the number of omitted names."""
    suffix = f" and {len(names) - max_items:,} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + suffix


def format_error(error: BaseException) -> str:
    """Format `error` as a single line that is short enough for a table cell."""
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, BenchError) else f"{type(error).__name__}: {text}"


def format_model_traceback(error: BaseException) -> str:
    """Format the traceback of the exception that caused `error`, without this package's frames.

    Return an empty string for a BenchError that was not caused by another type of exception.
    """
    while isinstance(error, BenchError):
        if error.__cause__ is None:
            return ""
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    external_frames = [frame for frame in frames if not _is_internal_frame(frame.filename)]
    lines = [*traceback.format_list(external_frames or frames), *traceback.format_exception_only(error)]
    return f"Traceback (most recent call last):\n{''.join(lines)}".rstrip()


def _is_internal_frame(filename: str) -> bool:
    return Path(filename).is_relative_to(_PACKAGE_DIRECTORY) or any(
        marker in filename for marker in _INTERNAL_FRAME_MARKERS
    )


def wrap_text(text: str, width: int = TERMINAL_WIDTH, prefix: str = "") -> str:
    """Wrap `text` to `width` columns with a hanging indent after `prefix`, without splitting paths or options."""
    return textwrap.fill(
        text,
        width,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
