"""Command handlers. Each calls the Python API, prints the result and returns the exit status."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bench
from bench.cli.parser import make_parser
from bench.errors import BadInputError, BenchError, DataWarning

if TYPE_CHECKING:
    from bench.analysis.frames import Run


def main() -> None:
    # Importing torch allocates about a million objects, which the default GC threshold would scan repeatedly.
    gc.set_threshold(100_000)
    try:
        exit_status = _dispatch_command()
        sys.stdout.flush()
    except BenchError as error:
        print(f"Error: {error}", file=sys.stderr)
        exit_status = error.exit_status
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        exit_status = 1
    except BrokenPipeError:
        # The reader closed the pipe, as `| head` does. Redirect stdout so that the flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = 1
    sys.exit(exit_status)


def _dispatch_command() -> int:
    parser = make_parser()
    arguments = vars(parser.parse_args())
    command = arguments.pop("command")
    if command is None:
        parser.print_help()
        return BadInputError.exit_status
    return _COMMAND_HANDLERS[command](**arguments)


def _handle_run(dry_run: bool, quiet: bool, **options: Any) -> int:
    if not dry_run:
        return _report_run_result(bench.run(**options, quiet=quiet), include_dataset_summary=quiet)
    trials, benchmark_count = bench.dry_run(**options)
    for trial in trials:
        print(trial.name)
    print(f"{len(trials)} trials, {benchmark_count} benchmarks")
    return 0


def _handle_study(**options: Any) -> int:
    return _report_run_result(bench.study(**options))


def _report_run_result(run: "Run", include_dataset_summary: bool = False) -> int:
    from bench.cli.terminal import print_run

    print_run(run, include_dataset_summary)
    return 1 if run.failures else 0


def _handle_list() -> int:
    from bench.errors import wrap_text

    for category, entries in bench.catalogue().items():
        print(f"{category.capitalize()}:")
        for name, description in entries.items():
            print(wrap_text(description, prefix=f"  {name:<18}"))
        print()
    print("Other models: timm:NAME, torchvision:NAME, FILE.py:NAME or MODULE:NAME.")
    print("Other datasets: the path of your images or your table.")
    return 0


def _handle_report(runs: list[Path], out: Path | None) -> int:
    # seaborn and numpy optionally import `blocked_modules`, which the report does not use. Those imports would take
    # 25% of the command's run time.
    blocked_modules = [name for name in ("scipy.stats", "scipy.cluster", "pytest") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]
    try:
        print(f"Report: {bench.report(*runs, out=out)}")
    finally:
        for name in blocked_modules:
            del sys.modules[name]
    return 0


def _handle_compare(base: Path, new: Path, threshold: str, strict: bool, markdown: Path | None) -> int:
    from bench.cli.terminal import print_comparison

    comparison = bench.compare(base, new, _parse_threshold(threshold), markdown)
    print_comparison(comparison)
    return comparison.exit_status(strict)


def _handle_check(threshold: str, strict: bool, **options: Any) -> int:
    comparison = bench.check(threshold=_parse_threshold(threshold), **options)
    from bench.cli.terminal import print_comparison

    print_comparison(comparison)
    return comparison.exit_status(strict)


def _handle_history(threshold: str, **options: Any) -> int:
    history = bench.history(threshold=_parse_threshold(threshold), **options)
    from bench.cli.terminal import print_history

    print_history(history)
    return 1 if history.regressed else 0


def _parse_threshold(threshold: str) -> float:
    """Convert `threshold` to a fraction: "5%", "5" and "0.05" all return 0.05."""
    try:
        value = float(threshold.removesuffix("%"))
    except ValueError:
        raise BadInputError(f"--threshold is {threshold}; expected a percentage, such as 5%.") from None
    is_percentage = threshold.endswith("%") or value >= 1
    return value / 100 if is_percentage else value


def _handle_predict(
    run: Path, source: Path, out: Path, model: str | None, device: str, **reader_options: str | None
) -> int:
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", DataWarning)
        predictions = bench.predict(run, source, model, out, device, **reader_options)
    for warning in caught_warnings:
        print(f"Warning: {warning.message}", file=sys.stderr)
    print(f"Wrote {len(predictions):,} predictions to {out}")
    return 0


def _handle_cache(clear: bool) -> int:
    cache = bench.cache(clear)
    print(f"{cache.folder}: {cache.size_bytes / 1e6:,.1f} MB")
    if cache.in_use:
        print(f"Datasets in use by a run were not removed: {cache.in_use}.")
    return 0


_COMMAND_HANDLERS: dict[str, Callable[..., int]] = {
    "run": _handle_run,
    "study": _handle_study,
    "list": _handle_list,
    "report": _handle_report,
    "compare": _handle_compare,
    "check": _handle_check,
    "history": _handle_history,
    "predict": _handle_predict,
    "cache": _handle_cache,
}


@contextmanager
def skip_interpreter_finalization() -> Iterator[None]:
    """Terminate with `os._exit` at exit if the block raises `SystemExit` with an integer code.

    Python's finalization takes seconds once torch is imported. `gc.freeze()` would save the same time, but Triton then
    prints a long report of leaked objects.

    Exit handlers registered inside the block still run, because `atexit` calls handlers in reverse order.
    """
    exit_status = None

    @atexit.register
    def flush_and_exit() -> None:
        if isinstance(exit_status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    try:
        yield
    except SystemExit as exit_request:
        exit_status = exit_request.code
        raise
