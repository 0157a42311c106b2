"""The Python API, with one function per command. Slow imports are deferred to the calls that need them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Unpack

from bench.config.declaration import document_fields
from bench.config.keywords import CheckOptions, HistoryOptions, PredictOptions, RunOptions, StudyOptions
from bench.config.options import ModelReference, Options, get_keyword_options
from bench.config.parsing import parse_commit_options, parse_options
from bench.errors import BadInputError
from bench.progress import ProgressReporter
from bench.storage.run_directory import (
    REPORT_FILE,
    acquire_run_directory,
    open_history_directory,
    resolve_run_directory,
    write_atomically,
)
from bench.workers.startup import defer_sigint, start_fork_server

if TYPE_CHECKING:
    import pandas as pd

    from bench.analysis.frames import Run
    from bench.config.specs import TrialSpec
    from bench.gates.changes import Comparison
    from bench.gates.history import History
    from bench.inference.loaded_run import LoadedRun
    from bench.runner.plan import VariantPlan

    RunLike = Run | Path | str

Models = ModelReference | Iterable[ModelReference] | None


class Cache(NamedTuple):
    """The location and size of the data cache.

    Attributes:
        folder: The cache directory.
        size_bytes: The total size of the cached files.
        in_use: The number of datasets that were not cleared because a run is using them.
    """

    folder: Path
    size_bytes: int
    in_use: int


@document_fields("Keyword Args", get_keyword_options("run"))
def run(
    models: Models = None, *, config: Path | str | None = None, quiet: bool = False, **options: Unpack[RunOptions]
) -> "LoadedRun":
    """Measure the size, speed and accuracy of models, and write a report.

    Models are trained and timed in worker processes, so the caller's torch settings are unchanged.

    Args:
        models: One or several models, or a comma-separated string of them. Each is a name that `--models` accepts, a
            function, a class or an `nn.Module`. By default the built-in models for the type of the dataset.
        config: A TOML file of options. Keyword arguments take precedence over it.
        quiet: Whether to suppress progress output.
        **options: The options of `python -m bench run`.

    Returns:
        The finished run. A failed benchmark or trial does not raise an error; it is listed in the run's `failures`.

    Raises:
        BadInputError: If an option, the dataset or the output directory is invalid.
        BenchError: If the results cannot be written.
    """
    parsed_options = parse_options(config, models=models, **options)
    progress = ProgressReporter(quiet)
    with acquire_run_directory(parsed_options.out, "run") as run_directory:
        start_fork_server(parsed_options)
        with defer_sigint():
            from bench.inference.loaded_run import LoadedRun
            from bench.runner.execution import execute_plan
            from bench.runner.planning import plan_run

        plan = plan_run(parsed_options, progress.log)
        python_specs = {trial.model.name: trial.model for trial in plan.trials if trial.model.factory}
        return LoadedRun(run_directory, execute_plan(plan, run_directory, progress), python_specs)


def _plan_commit_comparison(options: Options, progress: ProgressReporter) -> "VariantPlan":
    """Return the run plan for `check` and `history`, the commands that compare commits."""
    start_fork_server(options)
    with defer_sigint():
        from bench.runner.planning import plan_variants

    return plan_variants(options, progress.log)


@document_fields("Keyword Args", get_keyword_options("run"))
def dry_run(
    models: Models = None, *, config: Path | str | None = None, **options: Unpack[RunOptions]
) -> tuple[list["TrialSpec"], int]:
    """Plan a run without training or timing anything.

    Args:
        models: The models, as for `run`.
        config: A TOML file of options. Keyword arguments take precedence over it.
        **options: The options of `python -m bench run`.

    Returns:
        The trials that `run` would train, and the number of benchmarks that it would time. Each trial has a `name`, a
        `recipe`, a `seed` and a `fold`.

    Raises:
        BadInputError: If an option or the dataset is invalid.
    """
    parsed_options = parse_options(config, models=models, **options)
    start_fork_server(parsed_options)
    with defer_sigint():
        from bench.runner.planning import plan_run

    plan = plan_run(parsed_options, ProgressReporter().log)
    return list(plan.trials), len(plan.benchmarks) * (2 if plan.uses_saturating_batch else 1)


@document_fields("Keyword Args", get_keyword_options("study"), show_defaults=False)
def study(name: str, *, quiet: bool = False, **options: Unpack[StudyOptions]) -> "LoadedRun":
    """Run a built-in study, and write its report.

    Args:
        name: The name of a study from `catalogue()`.
        quiet: Whether to suppress progress output.
        **options: The options of `python -m bench study`. Each study has its own default dataset, epochs and seeds.

    Returns:
        The finished run.

    Raises:
        BadInputError: If `name` is unknown, or an option is invalid or not accepted by the study.
        BenchError: If the dataset is unavailable, or the results cannot be written.
    """
    start_fork_server()
    with defer_sigint():
        from bench.inference.loaded_run import LoadedRun
        from bench.studies import find_study
        from bench.studies.study import run_study

    selected_study = find_study(name)
    parsed_options = selected_study.resolve_options(options)
    with acquire_run_directory(parsed_options.out, name) as run_directory:
        return LoadedRun(
            run_directory, run_study(selected_study, parsed_options, run_directory, ProgressReporter(quiet))
        )


def load(run: "RunLike") -> "LoadedRun":
    """Load a stored run.

    Args:
        run: A run directory, its results.json, or a loaded run.

    Returns:
        The run, with its DataFrames and its trained models.

    Raises:
        BadInputError: If `run` is not a run, is corrupt, or has a newer format than this release reads.
    """
    from bench.analysis.frames import Run
    from bench.inference.loaded_run import LoadedRun
    from bench.storage.results import read_results

    if isinstance(run, Run):
        return LoadedRun(run.folder, read_results(run.folder), run.python_specs)
    return LoadedRun(resolve_run_directory(run), read_results(run))


def report(*runs: "RunLike", out: Path | str | None = None) -> Path:
    """Render the HTML report of one stored run, or a combined report of several.

    Args:
        *runs: The runs. Each is a run directory, its results.json, or a loaded run.
        out: The HTML file or the directory to write to. By default the first run's directory.

    Returns:
        The path of the report.

    Raises:
        BadInputError: If `runs` is empty, a run cannot be loaded, or `out` is a protected file.
        BenchError: If the report cannot be written.
    """
    from bench.output_files import validate_report_path

    runs_by_directory = {loaded_run.folder.resolve(): loaded_run for loaded_run in map(load, runs)}
    unique_runs: list[Run] = list(runs_by_directory.values())
    if not unique_runs:
        raise BadInputError(f"`runs` requires at least one run directory; got {len(runs)}.")
    path = _resolve_report_path(unique_runs, out)
    validate_report_path(path, unique_runs)
    from bench.reporting.page import render_page

    write_atomically(path, render_page(unique_runs))
    return path


def _resolve_report_path(runs: Sequence["Run"], out: Path | str | None) -> Path:
    if out is not None:
        path = Path(out).expanduser()
        return path if path.suffix.lower() in (".html", ".htm") else path / REPORT_FILE
    if len(runs) == 1:
        return runs[0].report
    return runs[0].folder / f"report-with-{runs[-1].folder.resolve().name}.html"


def compare(
    base: "RunLike", new: "RunLike", threshold: float = 0.05, markdown: Path | str | None = None
) -> "Comparison":
    """Compare the benchmarks and test scores of two stored runs.

    Args:
        base: The earlier run: a run directory, its results.json, or a loaded run.
        new: The later run.
        threshold: The increase in time or size that counts as a regression, as a fraction.
        markdown: A file to which the comparison is also written, as a Markdown table.

    Returns:
        The changes from `base` to `new`. A regression does not raise an error.

    Raises:
        BadInputError: If a run cannot be loaded, the runs have nothing in common, `threshold` is not in the range
            [0, 1), or `markdown` is a protected file.
    """
    from bench.gates.changes import compare_results

    _validate_threshold(threshold)
    runs = [load(base), load(new)]
    path = _resolve_output_path(markdown, "--markdown", runs)
    return _write_comparison_markdown(compare_results(runs[0].results, runs[1].results, threshold), path)


@document_fields("Keyword Args", get_keyword_options("check"))
def check(
    models: Models = None,
    *,
    base: str,
    threshold: float = 0.05,
    markdown: Path | str | None = None,
    config: Path | str | None = None,
    quiet: bool = False,
    **options: Unpack[CheckOptions],
) -> "Comparison":
    """Compare the working tree's models with those of a commit, using interleaved measurements.

    The repository is the one that contains the current directory.

    Args:
        models: The models of the repository, such as "./my_net.py:build". Required unless `config` sets them.
        base: The commit to compare with, such as "main".
        threshold: The increase in time or size that counts as a regression, as a fraction.
        markdown: A file to which the comparison is also written, as a Markdown table.
        config: A TOML file of options. Keyword arguments take precedence over it.
        quiet: Whether to suppress progress output.
        **options: The options of `python -m bench check`.

    Returns:
        The changes from `base` to the working tree. A regression does not raise an error.

    Raises:
        BadInputError: If an argument is invalid, `base` is not a commit, or nothing can be compared.
    """
    _validate_threshold(threshold)
    parsed_options = parse_commit_options("check", config, models=models, **options)
    path = _resolve_output_path(
        markdown, "--markdown", [], [Path(parsed_options.dataset), *([Path(config)] if config else [])]
    )
    progress = ProgressReporter(quiet)
    plan = _plan_commit_comparison(parsed_options, progress)
    with defer_sigint():
        from bench.gates.check import check_against_commit

    return _write_comparison_markdown(check_against_commit(base, plan, threshold, progress), path)


@document_fields("Keyword Args", get_keyword_options("history"))
def history(
    commits: str,
    models: Models = None,
    *,
    threshold: float = 0.01,
    out: Path | str | None = None,
    config: Path | str | None = None,
    quiet: bool = False,
    **options: Unpack[HistoryOptions],
) -> "History":
    """Time models at each commit of a range, interleaved with the first commit, and write a report.

    Args:
        commits: The range FIRST..LAST, in the repository that contains the current directory.
        models: The models of the repository, such as "./my_net.py:build". Required unless `config` sets them.
        threshold: The increase in time or size that counts as a regression, as a fraction.
        out: The output directory for history.html and history.csv. By default a new directory in reports/.
        config: A TOML file of options. Keyword arguments take precedence over it.
        quiet: Whether to suppress progress output.
        **options: The options of `python -m bench history`.

    Returns:
        The timings of all commits, and the commits at which speed or size changed.

    Raises:
        BadInputError: If an argument is invalid, the range is empty or too long, or a model fails at the first commit.
    """
    _validate_threshold(threshold)
    parsed_options = parse_commit_options("history", config, models=models, **options)
    progress = ProgressReporter(quiet)
    with open_history_directory(Path(out).expanduser() if out else None) as output_directory:
        plan = _plan_commit_comparison(parsed_options, progress)
        with defer_sigint():
            from bench.device import describe_hardware
            from bench.gates.history import measure_history, write_history

        commit_history = measure_history(commits, plan, threshold, progress)
        command = f"{parsed_options.format_command('history', commits)} --threshold {100 * threshold:g}%"
        write_history(commit_history, output_directory, command, describe_hardware(plan.device, plan.threads))
    return commit_history


def _validate_threshold(threshold: float) -> None:
    if not 0 <= threshold < 1:
        raise BadInputError(
            f"--threshold must be a fraction of at least 0 and below 1; got {threshold}. "
            "Pass, for example, 0.05, or 5% on the command line."
        )


def _resolve_output_path(
    output: Path | str | None, option: str, runs: Sequence["Run"], inputs: Sequence[Path] = ()
) -> Path | None:
    """Return `output` as a path, or None if it is unset. Raise an error if writing it would overwrite other data."""
    if not output:
        return None
    from bench.output_files import validate_output_path

    path = Path(output).expanduser()
    validate_output_path(path, option, runs, inputs)
    return path


def _write_comparison_markdown(comparison: "Comparison", markdown: Path | None) -> "Comparison":
    if markdown:
        write_atomically(markdown, comparison.markdown())
    return comparison


@document_fields("Keyword Args", get_keyword_options("predict"))
def predict(
    run: "RunLike",
    source: object,
    model: ModelReference | None = None,
    out: Path | str | None = None,
    device: str = "auto",
    **options: Unpack[PredictOptions],
) -> "pd.DataFrame":
    """Predict new samples with a trained model of a run.

    Args:
        run: A run directory, its results.json, or a loaded run.
        source: The samples: a file, a directory, a DataFrame, an array, a tensor, images or a torch Dataset.
        model: The model's name, or the function, class or `nn.Module` that defines it. Required if the run has several
            neural networks.
        out: A CSV, Parquet or xlsx file to which the predictions are also written.
        device: The device on which to predict: "auto", "cpu", "cuda[:N]" or "mps".
        **options: The options of `python -m bench predict` that specify how a table is parsed.

    Returns:
        One row per sample, with its id, the prediction and, for classification, the class probabilities.

    Raises:
        BadInputError: If the model cannot be restored, `source` does not match the training data, or `out` is a
            protected file.

    Warns:
        DataWarning: If the samples or the model's code may differ from those used in training.
    """
    from bench.output_files import write_predictions

    loaded_run = load(run)
    path = _resolve_output_path(
        out, "--out", [loaded_run], [Path(source).expanduser()] if isinstance(source, str | Path) else []
    )
    frame = loaded_run.model(model, device).predict(source, **options)
    if path:
        write_predictions(path, frame)
    return frame


def catalogue() -> dict[str, dict[str, str]]:
    """List the registered models, datasets and studies.

    Returns:
        A dict with the keys "models", "datasets" and "studies". Each value maps a name to a one-line description.
    """
    from bench.registry.lookup import get_dataset_registry, get_model_registry
    from bench.studies import get_studies
    from bench.training.trial import NAMED_ESTIMATORS

    return {
        "models": {name: entry.description for name, entry in (get_model_registry() | NAMED_ESTIMATORS).items()},
        "datasets": {name: entry.description for name, entry in get_dataset_registry().items()},
        "studies": {name: study.question for name, study in get_studies().items()},
    }


def cache(clear: bool = False) -> Cache:
    """Inspect or clear the cache of downloaded and decoded data.

    Args:
        clear: Whether to first remove everything that no run is using.

    Returns:
        The location and size of the cache.
    """
    from bench.data.builtin import clear_cache, compute_cache_bytes, get_cache_directory

    in_use = clear_cache() if clear else 0
    return Cache(get_cache_directory(), compute_cache_bytes(), in_use)
