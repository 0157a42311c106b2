"""The sections on the parameters and the time of each layer."""

from bench.analysis.labels import format_model_label
from bench.analysis.scores import TrialGroup
from bench.config.specs import Phase, Stage
from bench.reporting.formatting import format_count
from bench.reporting.overview import Section
from bench.storage.figures import Cell, Chart, Row, Table
from bench.storage.records import LayerCost, ModelStats, ProfileRecord

_MAX_PARAMETER_BARS = 10
_MAX_PARAMETER_CHARTS = 6
_ALL_CATEGORIES_NOTE = (
    "These counts, the FLOPs and the timings are for a model with an input for every category in the table. "
    "A trained model has inputs only for the categories in its training rows."
)

_MAX_PROFILE_BARS = 10
_MAX_PROFILE_CHARTS = 6
_PROFILE_METHOD_NOTE = (
    "Times are each layer's self time in eager mode, excluding the layers that it calls, as the median over the steps. "
    "FLOPs are for one sample's forward pass. Memory is the layer's weights plus its forward-pass allocations."
)
PROFILING_OVERHEAD_NOTE = "Profiling adds overhead at each layer, so these times sum to more than a benchmarked step."

Profiles = list[tuple[str, ProfileRecord]]  # Pairs of (run name, profile).


def build_parameter_section(model_stats: list[ModelStats], groups: list[TrialGroup]) -> Section:
    stats_by_model: dict[str, ModelStats] = {}
    for stats in model_stats:
        if stats.status.ok and len(stats.layers) > 1:
            stats_by_model.setdefault(stats.model, stats)
    reported_stats = list(stats_by_model.values())
    matches_trained_models = all(
        record.params == group.model_stats.params for group in groups if group.model_stats for record in group.trials
    )
    return Section(
        "Parameters by layer",
        charts=[_build_parameter_chart(stats) for stats in reported_stats[:_MAX_PARAMETER_CHARTS]],
        collapsed=[_build_parameter_table(stats) for stats in reported_stats],
        notes=[] if matches_trained_models else [_ALL_CATEGORIES_NOTE],
    )


def _build_parameter_chart(stats: ModelStats) -> Chart:
    largest = sorted(stats.layers, key=lambda layer: -layer.params)[:_MAX_PARAMETER_BARS]
    chart = Chart(f"Parameters of {stats.label}", "bars", "fraction of parameters", percent="x")
    for layer in stats.layers:
        if layer in largest:
            fraction = layer.params / (stats.params or 1)
            chart.add_point(stats.label, fraction, f"{layer.name} {layer.type}", stats.model, text=f"{fraction:.1%}")
    if len(stats.layers) > len(largest):
        chart.caption = f"The {len(largest)} largest of {len(stats.layers)} layers."
    return chart


def _build_parameter_table(stats: ModelStats) -> Table:
    rows: list[Row] = []
    for layer in stats.layers:
        fraction = layer.params / (stats.params or 1)
        params_cell = Cell(f"{layer.params:,}", layer.params)
        rows.append(
            {
                "Layer": layer.name,
                "Type": layer.type,
                "Parameters": params_cell,
                "Fraction": Cell(f"{fraction:.1%}", fraction),
            }
        )
    return Table.from_rows(f"All layers of {stats.label}", rows)


def build_profile_section(profiles: Profiles) -> Section:
    valid_profiles = [(run_name, profile) for run_name, profile in profiles if profile.status.ok]
    if not valid_profiles:
        return Section("Layer profile")
    return Section(
        "Layer profile",
        notes=[_PROFILE_METHOD_NOTE, PROFILING_OVERHEAD_NOTE],
        charts=[_build_profile_chart(run_name, profile) for run_name, profile in valid_profiles[:_MAX_PROFILE_CHARTS]],
        tables=[build_stage_table(valid_profiles)],
        collapsed=[
            build_layer_profile_table(run_name, profile, profile.layers) for run_name, profile in valid_profiles
        ],
    )


def _format_profile_title(run_name: str, profile: ProfileRecord) -> str:
    return (
        f"{format_model_label(profile.model, profile.setting, run_name)} "
        f"{profile.phase} {profile.mode} batch {profile.batch_size}"
    )


def select_slowest_layers(profile: ProfileRecord, count: int) -> list[LayerCost]:
    """Return the `count` slowest layers of `profile`, in model order."""
    names = {layer.name for layer in sorted(profile.layers, key=lambda layer: -layer.seconds)[:count]}
    return [layer for layer in profile.layers if layer.name in names]


def _build_profile_chart(run_name: str, profile: ProfileRecord) -> Chart:
    chart = Chart(_format_profile_title(run_name, profile), "bars", "milliseconds per step")
    for layer in select_slowest_layers(profile, _MAX_PROFILE_BARS):
        chart.add_point(profile.model, 1000 * layer.seconds, f"{layer.name} {layer.type}".strip())
    if len(profile.layers) > _MAX_PROFILE_BARS:
        chart.caption = f"The {_MAX_PROFILE_BARS} slowest of {len(profile.layers)} layers."
    return chart


def build_stage_table(profiles: Profiles) -> Table:
    rows: list[Row] = []
    for run_name, profile in profiles:
        if profile.phase is Phase.TRAIN and profile.status.ok:
            row: Row = {
                "Benchmark": _format_profile_title(run_name, profile),
                "Step": _make_duration_cell(profile.seconds),
            }
            for stage in Stage:
                row[stage.capitalize()] = _make_duration_cell(profile.stages.get(stage, 0.0), profile.seconds)
            rows.append(row)
    return Table.from_rows("The stages of a training step", rows)


def build_layer_profile_table(run_name: str, profile: ProfileRecord, layers: list[LayerCost]) -> Table:
    rows: list[Row] = [
        {
            "Layer": layer.name or "the model",
            "Type": layer.type,
            "Output": " x ".join(map(str, layer.output_shape)),
            "FLOPs": Cell(format_count(layer.flops), layer.flops),
            "Memory": Cell(f"{layer.memory_bytes / 1e6:,.2f} MB", layer.memory_bytes),
            "Forward": _make_duration_cell(layer.forward_seconds),
            "Backward": _make_duration_cell(layer.backward_seconds) if layer.backward_seconds else None,
            "% of step": Cell(f"{layer.seconds / profile.seconds:.1%}", layer.seconds),
        }
        for layer in layers
    ]
    return Table.from_rows(f"Layers of {_format_profile_title(run_name, profile)}", rows)


def _make_duration_cell(seconds: float, total_seconds: float | None = None) -> Cell:
    return Cell(f"{1000 * seconds:,.2f} ms", seconds, f"{seconds / total_seconds:.0%}" if total_seconds else "")
