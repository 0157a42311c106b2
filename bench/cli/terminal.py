"""Print results to the terminal, at most 100 columns wide."""

import itertools
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable

from bench.analysis.frames import Run
from bench.config.specs import Phase
from bench.errors import TERMINAL_WIDTH, wrap_text
from bench.reporting.cost import describe_training_costs
from bench.reporting.formatting import MAX_LISTED_NAMES
from bench.reporting.layers import (
    PROFILING_OVERHEAD_NOTE,
    Profiles,
    build_layer_profile_table,
    build_stage_table,
    select_slowest_layers,
)
from bench.reporting.method import summarize_dataset
from bench.reporting.overview import ReportData, Summary
from bench.reporting.speed import build_speed_table, describe_runtime_settings, describe_untimed_benchmarks
from bench.reporting.summary import build_summary
from bench.storage.figures import Cell, Table

if TYPE_CHECKING:
    from bench.gates.changes import Comparison
    from bench.gates.history import History

_PAGE_ONLY_COLUMNS = ("Top-5", "Validation", "Peak memory", "FLOP/s", "Output error", "Status")
# The columns that the printed results table omits, because the speed tables already show them.
_THROUGHPUT_COLUMNS = ("Training samples/s", "Inference samples/s")
_MAX_PRINTED_LAYERS = 12


class _Terminal:
    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False)
        self.console.width = min(self.console.width, TERMINAL_WIDTH) if self.console.is_terminal else TERMINAL_WIDTH

    def print_verbatim(self, text: str, style: str = "") -> None:
        """Print `text` without line wrapping, so that it can be copied."""
        self.console.print(text, style=style, soft_wrap=True)

    def print_wrapped(self, sentences: Iterable[str], prefix: str = "", style: str = "") -> None:
        for sentence in filter(None, sentences):
            self.print_verbatim(wrap_text(sentence, self.console.width, prefix), style)

    def print_table(
        self, table: Table, excluded_columns: Collection[str] = (), detailed_columns: Collection[str] = ()
    ) -> None:
        """Print `table` without `excluded_columns`. Cells in `detailed_columns` also show `Cell.detail`."""
        if not table.rows:
            return
        rich_table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
        columns = []
        for index, name in enumerate(table.columns):
            if name in excluded_columns:
                continue
            columns.append([_format_cell(row[index], name in detailed_columns) for row in table.rows])
            is_numeric = index in table.numeric_column_indices
            # Size numeric columns so that the header wraps before any cell does.
            width = max(map(cell_len, [*columns[-1], *name.split()])) if is_numeric else None
            rich_table.add_column(name, justify="right" if is_numeric else "left", overflow="fold", max_width=width)
        for row in zip(*columns, strict=True):
            rich_table.add_row(*row)
        self.console.print()
        self.print_wrapped([table.title], style="bold")
        self.console.print(rich_table)


def _format_cell(cell: Cell, with_detail: bool) -> str:
    return f"{cell.text} ({cell.detail})" if with_detail and cell.detail else cell.text


def print_run(run: Run, include_dataset_summary: bool = False) -> None:
    """Print the tables of `run`, and then its summary, so that the summary stays visible.

    `include_dataset_summary` also describes the user's datasets, for a run that did not log that description.
    """
    terminal = _Terminal()
    view = ReportData([run])
    for info in view.datasets:
        if include_dataset_summary and info.fingerprint and not info.builtin:
            terminal.print_wrapped(summarize_dataset(info))
    for phase in Phase:
        phase_table = build_speed_table(view.timings, phase)
        terminal.print_table(phase_table, _PAGE_ONLY_COLUMNS, detailed_columns=phase_table.columns[:1])
    terminal.print_wrapped([*describe_untimed_benchmarks(view.timings), describe_runtime_settings(view.timings)])
    _print_profiles(terminal, view.profiles)
    detailed_columns = [*view.results_table.columns[1:2], "Training time", "Parameters"]
    terminal.print_table(view.results_table, _PAGE_ONLY_COLUMNS + _THROUGHPUT_COLUMNS, detailed_columns)
    if view.timings and not view.study:
        terminal.print_wrapped(
            describe_training_costs(
                [group for groups in view.comparisons for group in groups][:MAX_LISTED_NAMES], view.timings
            )
        )
    terminal.print_wrapped(
        dict.fromkeys(f"{stats.model} is altered: {stats.altered}." for stats in view.model_stats if stats.altered)
    )
    for model, traceback_text in view.tracebacks.items():
        terminal.print_verbatim(f"\n{model}: {traceback_text}")
    summary = build_summary(view)
    if view.study:
        summary.findings = view.study.findings
    _print_summary(terminal, summary)
    terminal.print_verbatim(f"\nReport: {run.report}")


def _print_profiles(terminal: _Terminal, profiles: Profiles) -> None:
    for run_name, profile in profiles:
        table = build_layer_profile_table(run_name, profile, select_slowest_layers(profile, _MAX_PRINTED_LAYERS))
        table.title += f": the {len(table.rows)} slowest of {len(profile.layers)}"
        terminal.print_table(table)
    terminal.print_table(build_stage_table(profiles))
    if profiles:
        terminal.print_wrapped([PROFILING_OVERHEAD_NOTE])


def _print_summary(terminal: _Terminal, summary: Summary) -> None:
    terminal.console.print()
    terminal.print_wrapped([summary.title], style="bold")
    terminal.print_wrapped(
        [", ".join(summary.context), *(f"{name}: {text}" for name, text in summary.premises.items())]
    )
    terminal.print_wrapped(summary.findings, "- ")
    if summary.recommendations:
        terminal.print_table(summary.recommendations, detailed_columns=summary.recommendations.columns)
        terminal.print_wrapped([summary.recommendations.caption])
    if summary.code:
        terminal.print_verbatim("\nIn PyTorch", style="bold")
        terminal.print_verbatim(summary.code)
    if summary.caveats or summary.failures:
        terminal.console.print()
    terminal.print_wrapped(summary.caveats, "Caveat: ")
    terminal.print_wrapped(summary.failures, "Problem: ")


def print_comparison(comparison: "Comparison") -> None:
    terminal = _Terminal()
    for name, changes in itertools.groupby(comparison.changes, key=lambda change: change.name):
        terminal.print_wrapped([name], style="bold")
        for change in changes:
            terminal.print_wrapped([change.evidence], f"  {change.measure:<13} {change.verdict:<13} ")
    terminal.console.print()
    terminal.print_wrapped([comparison.legend, comparison.headline])


def print_history(history: "History") -> None:
    terminal = _Terminal()
    terminal.print_wrapped((f"{commit.id} {commit.subject}: {change}" for commit, change in history.moves), "- ")
    terminal.print_wrapped([*history.problems, *history.findings])
    terminal.print_verbatim(f"\nReport: {history.report}")
