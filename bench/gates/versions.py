"""Locating, inspecting and timing versions of a model, such as those of the working tree and of a commit."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from bench.analysis.labels import format_model_label
from bench.analysis.throughput import Timing
from bench.config.specs import BenchmarkSpec, Checkout, ModelSpec, Phase, TrialSpec
from bench.device import make_failure_status
from bench.errors import BadInputError
from bench.modeling.summary import compute_model_stats, count_graph_breaks
from bench.recipes.resolution import TrialFactory
from bench.registry.importing import is_project_path, to_checkout_path
from bench.registry.lookup import (
    get_model_file,
    get_model_registry,
    is_python_object,
    load_model_entry,
    replace_model_file,
)
from bench.runner.plan import ModelVariant, VariantPlan
from bench.storage.records import ModelStats
from bench.timing.engine import ProgressUpdater, TargetEntry, TimingEngine
from bench.timing.matrix import build_benchmark_result, get_mode_status
from bench.timing.sampling import SamplingBudget
from bench.timing.timer import TargetGroup
from bench.timing.workloads import ModelTarget
from bench.workers.worker import ProgressCallback, Worker, WorkerError


@dataclass(frozen=True, eq=False)
class ModelVersion:
    """A model as defined by one commit or by the working tree."""

    variant: ModelVariant
    stats: ModelStats  # `stats.status` indicates whether the model can be built.
    trial: TrialSpec | None = None  # The trial with this version's recipe; None if the model cannot be built.
    graph_breaks: dict[Phase, int | None] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return format_model_label(self.variant.spec.name, self.variant.swept_values, "")


@dataclass(frozen=True)
class VersionTiming:
    """The timing of one benchmark for one model version."""

    benchmark: BenchmarkSpec
    timing: Timing


def resolve_variant_in_checkout(checkout: Checkout, variant: ModelVariant) -> ModelVariant:
    """Return a copy of the working tree's `variant` that loads its model from `checkout`."""
    spec = variant.spec
    file = _find_source_file(spec)
    if not (file and is_project_path(checkout.root, file)):
        raise BadInputError(
            f"{checkout.name} of this repository does not define {spec.name}: --models requires a source file in "
            f"{checkout.root}, outside site-packages; got {file or 'a model without an importable source file'}. "
            "Specify a file in the repository, as in ./my_net.py:build, or a top-level function of such a file."
        )
    # A function is pickled by name, and the worker resolves that name in the checkout.
    if is_python_object(spec):
        return replace(variant, spec=replace(spec, checkout=checkout))
    relocated_spec = replace_model_file(spec, to_checkout_path(checkout, file))
    return replace(variant, spec=replace(relocated_spec, checkout=checkout))


def _find_source_file(spec: ModelSpec) -> Path | None:
    if spec.reference in get_model_registry():
        return get_model_registry()[spec.reference].files[0]
    if not is_python_object(spec):
        return get_model_file(spec)
    function = load_model_entry(spec).build
    module = inspect.getmodule(function)
    # A function pickled by value is restored as a copy, so both versions would run the working tree's code.
    is_pickled_by_name = getattr(module, spec.name, None) is function
    return Path(inspect.getfile(module)) if module and is_pickled_by_name else None


def inspect_versions(plan: VariantPlan, variants: Sequence[ModelVariant]) -> list[ModelVersion]:
    """Return a `ModelVersion` for each of `variants`.

    Each is inspected in a separate process, with at most one concurrent process per thread of `plan`.
    """
    phases = list(map(Phase, plan.options.phases)) if "size" in plan.options.measure else []
    timeout = plan.worker_config.long_timeout
    versions = []
    for start in range(0, len(variants), plan.threads):
        with ExitStack() as stack:
            batch = [(variant, stack.enter_context(Worker("cpu", 1))) for variant in variants[start:][: plan.threads]]
            for variant, worker in batch:
                worker.submit(_inspect_version, (variant, plan.trial_factory, phases), timeout)
            versions += [_wait_for_version(variant, worker) for variant, worker in batch]
    return versions


def _inspect_version(
    argument: tuple[ModelVariant, TrialFactory, list[Phase]], device: torch.device, progress_callback: ProgressCallback
) -> ModelVersion:
    variant, trial_factory, phases = argument
    try:
        entry = load_model_entry(variant.spec)
        instance_spec = trial_factory.build_model_instance(variant.spec, entry, variant.overrides)
        model_stats = compute_model_stats(instance_spec)
        trial = trial_factory.build_trial(
            variant.spec, entry, model_stats.structure, variant.overrides, variant.swept_values
        )
    except Exception as error:
        raise WorkerError(make_failure_status(error)) from error
    return ModelVersion(
        variant, model_stats, trial, {phase: count_graph_breaks(instance_spec, phase) for phase in phases}
    )


def _wait_for_version(variant: ModelVariant, worker: Worker) -> ModelVersion:
    try:
        return worker.wait_for_result()
    except WorkerError as error:
        return ModelVersion(variant, ModelStats("", variant.spec.name, error.status))


def time_versions(
    plan: VariantPlan,
    version_groups: Sequence[Sequence[ModelVersion]],
    budget: SamplingBudget,
    is_conclusive: Callable[[list[Timing]], bool],
    update_progress: ProgressUpdater,
) -> list[list[list[VersionTiming]]]:
    """Time each group of valid versions, and return the results indexed as [group][benchmark][version]."""
    entries: dict[str, TargetEntry] = {}
    benchmarks: dict[str, tuple[BenchmarkSpec, ModelVersion]] = {}
    names: list[list[list[str]]] = []
    for group_index, versions in enumerate(version_groups):
        names_by_version = []
        for version_index, version in enumerate(versions):
            assert version.trial is not None
            version_benchmarks = {
                f"{group_index}.{version_index}.{benchmark.name}": benchmark
                for benchmark in plan.build_benchmarks(plan.trial_factory, version.trial, plan.modes)
            }
            for name, benchmark in version_benchmarks.items():
                entries[name] = TargetEntry(
                    ModelTarget(benchmark),
                    benchmark.label,
                    str(group_index),
                    str(version_index),
                    get_mode_status(benchmark, plan.worker_config),
                )
                benchmarks[name] = benchmark, version
            names_by_version.append(list(version_benchmarks))
        names.append([list(group) for group in zip(*names_by_version, strict=True)])
    engine = TimingEngine(entries, plan.worker_config, update_progress)

    def get_version_timing(name: str) -> VersionTiming:
        benchmark, version = benchmarks[name]
        return VersionTiming(
            benchmark, Timing(build_benchmark_result(benchmark, engine.series[name], plan.worker_config), version.stats)
        )

    def select_inconclusive(groups: list[TargetGroup]) -> list[TargetGroup]:
        get_entry_index = list(entries).index
        return [
            group
            for group in groups
            if not is_conclusive([get_version_timing(name).timing for name in sorted(group, key=get_entry_index)])
        ]

    engine.measure_groups([group for groups in names for group in groups], budget, select_inconclusive)
    return [[list(map(get_version_timing, group)) for group in groups] for groups in names]
