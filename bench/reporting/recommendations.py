"""The recommended mode for each model, its speedup, and the PyTorch snippet that enables it."""

from collections import defaultdict

from bench.analysis.stats import Interval
from bench.analysis.throughput import ModeRecommendation, Timing, recommend_modes, select_main_recommendation
from bench.config.modes import MODES
from bench.config.specs import Phase
from bench.reporting.formatting import PHASE_LABELS, format_duration, format_list, format_mode_label, format_speedup
from bench.storage.figures import Cell, Row, Table
from bench.storage.status import Outcome

_MAX_RECOMMENDATION_ROWS = 12
_MAX_INEFFECTIVE_MODES = 2  # The maximum number of modes without a significant speedup that one table cell lists.
# Keep the snippet lines short enough for a mobile viewport.
_AMP_SNIPPET = """\
# AMP
with torch.autocast("{device}", torch.{dtype}):
    outputs = model(inputs)"""
_GRAD_SCALER_SNIPPET = """\
scaler = torch.amp.GradScaler("{device}")  # once
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()"""
_CUDA_GRAPH_SNIPPET = """\
# CUDA graph: fixed tensors, after a warmup
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    step()
graph.replay()  # for each batch"""
_WINOGRAD_SNIPPET = "outputs = bench.with_winograd(model)(inputs)"


def build_recommendation_table(timings: list[Timing]) -> Table | None:
    """Return the table of recommended modes, or None if no model was timed in at least two modes."""
    by_phase = {phase: recommend_modes(timings, phase) for phase in Phase}
    recommendations = [
        recommendation
        for by_model in by_phase.values()
        for by_batch in by_model.values()
        for recommendation in by_batch
    ]
    if not any(recommendation.speedups for recommendation in recommendations):
        return None
    main_recommendations = [
        select_main_recommendation(by_batch) for by_model in by_phase.values() for by_batch in by_model.values()
    ]
    base_mode = min(
        (recommendation.baseline.benchmark.mode for recommendation in main_recommendations), key=list(MODES).index
    )
    labels = list(dict.fromkeys(timing.label for timing in timings if timing.ok))
    rows: list[Row] = []
    for label in labels[:_MAX_RECOMMENDATION_ROWS]:
        cells = {
            PHASE_LABELS[phase].capitalize(): _make_recommendation_cell(by_phase[phase].get(label), base_mode)
            for phase in Phase
        }
        rows.append({"Model": label, **cells})
    batch_sizes = format_list(f"{recommendation.batch_size:,}" for recommendation in main_recommendations)
    caption = [
        f"Relative to {format_mode_label(base_mode)} at batch {batch_sizes}.",
        describe_unsupported_modes(timings),
    ]
    if len(labels) > _MAX_RECOMMENDATION_ROWS:
        caption.append(f"These are the first {_MAX_RECOMMENDATION_ROWS} of {len(labels):,}.")
    return Table.from_rows("Recommended modes", rows, " ".join(filter(None, caption)))


def _make_recommendation_cell(by_batch: list[ModeRecommendation] | None, base_mode: str) -> Cell | None:
    if not by_batch:
        return None
    main = select_main_recommendation(by_batch)
    detail_clauses = [_format_recommendation_detail(main)]
    for other in by_batch:
        if other is main or not other.speedups:
            continue
        if other.has_speedup and (other.best.benchmark.mode, other.baseline.benchmark.mode) == (
            main.best.benchmark.mode,
            base_mode,
        ):
            detail_clauses.append(f"at batch {other.batch_size:,}, {format_speedup(other.speedups[other.best].value)}")
        elif _format_recommendation(other, base_mode) != _format_recommendation(main, base_mode):
            detail_clauses.append(f"at batch {other.batch_size:,}, {_format_recommendation(other, base_mode)}")
    return Cell(_format_recommendation(main, base_mode), detail="; ".join(filter(None, detail_clauses)))


def _format_recommendation(recommendation: ModeRecommendation, base_mode: str) -> str:
    """Return the main text of a recommendation cell.

    `base_mode` is the reference mode named in the caption. A model that failed in it has a different reference mode.
    """
    base_label = format_mode_label(recommendation.baseline.benchmark.mode)
    if not recommendation.speedups:
        return f"only {base_label} was timed" if len(recommendation.timings) == 1 else "timings not interleaved"
    base_suffix = "" if recommendation.baseline.benchmark.mode == base_mode else f" (relative to {base_label})"
    if recommendation.has_speedup:
        return (
            f"{format_mode_label(recommendation.best.benchmark.mode)}: "
            f"{format_speedup(recommendation.speedups[recommendation.best].value)}{base_suffix}"
        )
    return ("too noisy to tell" if recommendation.is_inconclusive else "nothing helps") + base_suffix


def _format_recommendation_detail(recommendation: ModeRecommendation) -> str:
    if not recommendation.has_speedup:
        effects = [
            f"{format_mode_label(timing.benchmark.mode)} {_describe_mode_effect(speedup)}"
            for timing, speedup in recommendation.speedups.items()
        ]
        return "" if recommendation.is_inconclusive else "; ".join(effects[:_MAX_INEFFECTIVE_MODES])
    best = recommendation.best
    if any(timing.eager is best and MODES[timing.benchmark.mode].compiler for timing in recommendation.speedups):
        return "torch.compile adds no clear speedup"
    steps = best.break_even_steps
    if not isinstance(steps, int):
        return ""
    return f"amortizes a {format_duration(best.benchmark.compile_seconds or 0)} compile in {steps:,} steps"


def _describe_mode_effect(speedup: Interval) -> str:
    if not speedup.excludes(1) or round(speedup.value, 2) == 1:
        return "makes no clear difference"
    return f"is {'only ' if speedup.value > 1 else ''}{format_speedup(speedup.value)}"


def describe_unsupported_modes(timings: list[Timing]) -> str:
    """Describe the modes that were unsupported for every model of a run, with each reason listed once per run."""
    statuses_by_mode = defaultdict(set)
    for timing in timings:
        statuses_by_mode[timing.run, timing.benchmark.mode].add(timing.benchmark.status)
    sentences: dict[tuple[str, str], str] = {}
    for (run_name, mode), statuses in statuses_by_mode.items():
        status, *others = statuses
        if status.outcome is Outcome.UNSUPPORTED and not others:
            run_clause = f' in the run "{run_name}"' if run_name else ""
            sentences.setdefault(
                (run_name, status.reason), f"{format_mode_label(mode)} was not timed{run_clause}: {status.reason}."
            )
    return " ".join(sentences.values())


def generate_recommended_code(timings: list[Timing], device_types: dict[str, str]) -> str:
    """Return the snippets of all recommended modes, deduplicated. `device_types` maps run names to device types."""
    by_batches = [by_batch for phase in Phase for by_batch in recommend_modes(timings, phase).values()]
    recommended_timings = [
        recommendation.best for by_batch in by_batches for recommendation in by_batch if recommendation.has_speedup
    ]
    indexed_snippets: list[tuple[int, str]] = []
    for timing in recommended_timings:
        indexed_snippets += _select_snippets(timing, device_types[timing.run])
    return "\n".join(snippet for _, snippet in sorted(set(indexed_snippets)))


def _select_snippets(timing: Timing, device: str) -> list[tuple[int, str]]:
    """Return the snippets that enable the mode of `timing`, each with its index in script order."""
    benchmark = timing.benchmark
    mode = MODES[benchmark.mode]
    mode_argument = f', mode="{mode.compiler}"' if mode.compiler_uses_cuda_graphs else ""
    snippets = [
        (mode.compiler, f"model = torch.compile(model, dynamic=False{mode_argument})"),
        (mode.winograd, _WINOGRAD_SNIPPET),
        (mode.amp, _AMP_SNIPPET.format(device=device, dtype=benchmark.dtype)),
        (benchmark.dtype == "float16" and benchmark.phase is Phase.TRAIN, _GRAD_SCALER_SNIPPET.format(device=device)),
        (mode.graph, _CUDA_GRAPH_SNIPPET),
    ]
    return [(index, snippet) for index, (is_needed, snippet) in enumerate(snippets) if is_needed]
