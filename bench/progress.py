"""Progress reporting: bars with the remaining time on a terminal, and text lines otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as rich_progress
from rich.console import Console

from bench.errors import wrap_text

_LOG_INTERVAL_SECONDS = 15


class ProgressReporter:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def log(self, text: str) -> None:
        self.console.print("\n".join(map(wrap_text, text.splitlines())))

    @contextmanager
    def track_stage(self, title: str) -> Iterator[Callable[[float, str], None]]:
        """Yield a callback `update_progress(fraction, detail)` that reports the progress of the stage `title`."""
        if not self.console.is_terminal:
            self.log(title)
            yield self._create_line_logger(title)
            return
        columns = (
            rich_progress.TextColumn(title, markup=False),
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeRemainingColumn(),
            rich_progress.TextColumn("{task.description}", markup=False),
        )
        # Keep the refresh rate low, because rendering competes with the benchmarks for CPU time.
        with rich_progress.Progress(
            *columns, console=self.console, refresh_per_second=1, transient=True, speed_estimate_period=120
        ) as bar:
            task = bar.add_task("", total=1)
            yield lambda fraction, detail: bar.update(task, completed=fraction, description=detail)

    def _create_line_logger(self, title: str) -> Callable[[float, str], None]:
        start_time = last_log_time = time.monotonic()

        def update_progress(fraction: float, detail: str) -> None:
            nonlocal last_log_time
            now = time.monotonic()
            if fraction > 0 and now > last_log_time + _LOG_INTERVAL_SECONDS:
                last_log_time = now
                remaining_seconds = (now - start_time) * (1 - fraction) / fraction
                self.log(f"  {fraction:.0%}, about {format_time_estimate(remaining_seconds)} left: {detail}")

        return update_progress


def format_time_estimate(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
