"""Profiling the time, FLOPs and memory of a step layer by layer."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.config.specs import BenchmarkSpec, Stage
from bench.device import force_eager, get_synchronize_fn
from bench.modeling.adapters import iter_autograd_nodes
from bench.modeling.summary import count_flops
from bench.progress import ProgressReporter
from bench.storage.records import LayerCost, ModelStats, ProfileRecord
from bench.storage.results import RunStore
from bench.timing.engine import ProgressUpdater, TargetEntry, TimingEngine, WorkerConfig
from bench.timing.matrix import get_mode_status
from bench.timing.sampling import SamplingBudget, TimingSeries
from bench.timing.targets import TargetRunner
from bench.timing.timer import BlockTiming, make_timer
from bench.timing.workloads import Workload, build_workload

_NO_LAYER = "-"  # The layer name for work outside any module. It is not a valid Python attribute name.
_FLOP_COUNT_BATCH_SIZE = 2

LayerStage = tuple[str, str]  # (layer name, stage)

# One replicate suffices, because a profile reports proportions without a confidence interval.
_PROFILE_BUDGET = SamplingBudget(total_seconds=0, replicate_seconds=1.0, max_replicates=1)


class _LayerProfiler:
    """Attributes each increase of a cumulative counter, such as elapsed time, to the currently executing layer."""

    def __init__(self, read_counter: Callable[[], float]) -> None:
        self.read_counter = read_counter
        self.totals: dict[LayerStage, float] = {}
        self.layer_stack = [_NO_LAYER]
        self.visited_nodes: set[object] = set()  # Autograd nodes that already have a hook.
        self.node_hooks = ExitStack()
        self.current_key: LayerStage = (_NO_LAYER, Stage.DATA)
        self.last_reading = 0.0

    def register_hooks(self, model: nn.Module) -> ExitStack:
        """Register forward hooks on `model`. Closing the returned ExitStack removes them."""
        hooks = ExitStack()
        for name, layer in _list_hookable_modules(model):
            hooks.enter_context(layer.register_forward_pre_hook(partial(self._handle_layer_entry, name)))
            hooks.enter_context(layer.register_forward_hook(self._handle_layer_exit))
        return hooks

    def profile_call(self, call: Callable[[], object], first_stage: Stage) -> None:
        self.totals = defaultdict(float)
        self.current_key = (_NO_LAYER, first_stage)
        self.last_reading = self.read_counter()
        with self.node_hooks:
            call()
            self.set_current_layer(*self.current_key)
        self.visited_nodes.clear()

    def set_current_layer(self, layer: str, stage: str, *_: object) -> None:
        reading = self.read_counter()
        self.totals[self.current_key] += reading - self.last_reading
        self.current_key = (layer, stage)
        self.last_reading = reading

    def _handle_layer_entry(self, name: str, _: nn.Module, inputs: object) -> None:
        self._handle_layer_transition(inputs, name)
        self.layer_stack.append(name)

    def _handle_layer_exit(self, _: nn.Module, inputs: object, outputs: object) -> None:
        self._handle_layer_transition(outputs, self.layer_stack[-2])
        self.layer_stack.pop()

    def _handle_layer_transition(self, values: object, next_layer: str) -> None:
        """Switch to `next_layer` and register backward hooks on the unvisited autograd nodes of `values`.

        The layer that was executing created those nodes, so they are attributed to its backward pass.
        """
        self.set_current_layer(next_layer, Stage.FORWARD)
        for node in iter_autograd_nodes(_list_tensors(values), self.visited_nodes):
            hook = node.register_prehook(partial(self.set_current_layer, self.layer_stack[-1], Stage.BACKWARD))
            self.node_hooks.callback(hook.remove)
        self.last_reading = self.read_counter()  # Exclude this graph traversal from the totals.


@dataclass(frozen=True)
class LayerProfileTarget:
    """An eager-mode benchmark whose blocks also record per-layer times.

    Its `check` returns the `LayerCost` list without timings.
    """

    benchmark: BenchmarkSpec
    has_slow_setup: bool = False

    def create_runner(self, device: torch.device) -> TargetRunner:
        workload = build_workload(self.benchmark, device)
        with force_eager():
            layers = _measure_layer_costs(workload, self.benchmark, device)
        profiler = _LayerProfiler(partial(_read_synchronized_clock, get_synchronize_fn(device)))
        profiler.register_hooks(workload.model)
        if workload.step:
            for optimizer in workload.step.optimizers.optimizers:
                optimizer.register_step_pre_hook(partial(profiler.set_current_layer, _NO_LAYER, Stage.OPTIMIZER))
        call = partial(profiler.profile_call, workload.eager_call, Stage.DATA if workload.step else Stage.FORWARD)
        return TargetRunner(
            make_timer(call, device),
            check=lambda: layers,
            call_context=force_eager,
            get_layer_seconds=lambda: dict(profiler.totals),
        )


def _read_synchronized_clock(synchronize: Callable[[], None]) -> float:
    synchronize()
    return time.perf_counter()


def _list_hookable_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named modules that support hooks. The cost of a TorchScript module is attributed to its caller."""
    return [(name, layer) for name, layer in model.named_modules() if not isinstance(layer, torch.jit.ScriptModule)]


def _list_tensors(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _measure_layer_costs(workload: Workload, benchmark: BenchmarkSpec, device: torch.device) -> list[LayerCost]:
    """Return the untimed cost of each layer, in the order of first call."""
    model = workload.model
    with _record_output_shapes(model) as shapes, _AllocationCounter() as allocations:
        profiler = _LayerProfiler(lambda: allocations.allocated_bytes)
        with profiler.register_hooks(model):
            profiler.profile_call(workload.eager_call, Stage.DATA)
    flops = _count_layer_flops(
        model, torch.randn(_FLOP_COUNT_BATCH_SIZE, *benchmark.model_instance.input_shape, device=device)
    )
    weights = _group_tensors_by_layer(model.named_parameters(), shapes)
    buffers = _group_tensors_by_layer(model.named_buffers(), shapes)
    return [
        LayerCost(
            name=name,
            type=type(model.get_submodule(name)).__name__,
            output_shape=shape,
            params=sum(weight.numel() for weight in weights[name]),
            flops=round(flops.get((name, Stage.FORWARD), 0) / _FLOP_COUNT_BATCH_SIZE),
            weight_bytes=sum(tensor.nbytes for tensor in weights[name] + buffers[name]),
            activation_bytes=round(profiler.totals.get((name, Stage.FORWARD), 0)),
        )
        for name, shape in shapes.items()
    ]


def _group_tensors_by_layer(
    tensors: Iterable[tuple[str, Tensor]], called_layers: Container[str]
) -> dict[str, list[Tensor]]:
    tensors_by_layer = defaultdict(list)
    for name, tensor in tensors:
        layer_name = name.rpartition(".")[0]
        # A module such as MultiheadAttention uses the weights of a submodule without calling it.
        while layer_name and layer_name not in called_layers:
            layer_name = layer_name.rpartition(".")[0]
        tensors_by_layer[layer_name].append(tensor)
    return tensors_by_layer


class _AllocationCounter(TorchDispatchMode):
    """Counts the bytes of the tensors that operations return, excluding views and in-place results."""

    allocated_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        input_pointers = {tensor.untyped_storage().data_ptr() for tensor in _list_dense_tensors((args, kwargs))}
        self.allocated_bytes += sum(
            output.nbytes
            for output in _list_dense_tensors(outputs)
            if output.untyped_storage().data_ptr() not in input_pointers
        )
        return outputs


def _list_dense_tensors(values: object) -> list[Tensor]:
    return [tensor for tensor in _list_tensors(values) if tensor.layout is torch.strided and not tensor.is_nested]


@contextmanager
def _record_output_shapes(model: nn.Module) -> Iterator[dict[str, list[int]]]:
    shapes: dict[str, list[int]] = {}

    def record_call(name: str, *_: object) -> None:
        shapes.setdefault(name, [])

    def record_output_shape(name: str, _: nn.Module, inputs: object, outputs: object) -> None:
        shapes[name] = next((list(tensor.shape) for tensor in _list_dense_tensors(outputs)), [])

    with ExitStack() as hooks:
        for name, layer in _list_hookable_modules(model):
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_call, name)))
            hooks.enter_context(layer.register_forward_hook(partial(record_output_shape, name)))
        yield shapes


def _count_layer_flops(model: nn.Module, inputs: Tensor) -> dict[LayerStage, float]:
    with count_flops() as counter:
        profiler = _LayerProfiler(lambda: counter.flops)
        with profiler.register_hooks(model):
            profiler.profile_call(lambda: model(inputs), Stage.FORWARD)
    return profiler.totals


def add_layer_timings(layers: list[LayerCost], blocks: list[BlockTiming]) -> list[LayerCost]:
    """Return copies of `layers` with their median forward and backward times over `blocks`."""

    def compute_median_seconds(layer: LayerCost, stage: Stage) -> float:
        return statistics.median(block.layer_seconds.get((layer.name, stage), 0.0) for block in blocks)

    return [
        replace(
            layer,
            forward_seconds=compute_median_seconds(layer, Stage.FORWARD),
            backward_seconds=compute_median_seconds(layer, Stage.BACKWARD),
        )
        for layer in layers
    ]


def compute_stage_seconds(blocks: list[BlockTiming]) -> dict[str, float]:
    """Return the seconds per stage as sums of per-layer medians, so that they are consistent with the layer times."""
    seconds: dict[str, float] = defaultdict(float)
    for layer_stage in blocks[0].layer_seconds:
        seconds[str(layer_stage[1])] += statistics.median(block.layer_seconds.get(layer_stage, 0.0) for block in blocks)
    return dict(seconds)


def profile_pending_benchmarks(
    benchmarks: Sequence[BenchmarkSpec],
    model_stats: Mapping[str, ModelStats],
    store: RunStore,
    config: WorkerConfig,
    progress: ProgressReporter,
) -> None:
    """Profile each of `benchmarks` whose model is valid and that has no successful profile in `store`."""
    stored = store.results.profiles
    pending = [
        benchmark
        for benchmark in benchmarks
        if (benchmark.name not in stored or stored[benchmark.name].status.is_failure)
        and model_stats[benchmark.model_instance.id].status.ok
    ]
    if not pending:
        return
    with progress.track_stage(f"Profiling the layers of {len(pending)} benchmarks") as update_progress:
        series_groups = profile_interleaved([[benchmark] for benchmark in pending], config, update_progress)
    for benchmark, (series,) in zip(pending, series_groups, strict=True):
        store.add_profile(build_profile_record(benchmark, series))


def profile_interleaved(
    groups: Sequence[Sequence[BenchmarkSpec]], worker_config: WorkerConfig, update_progress: ProgressUpdater
) -> list[list[TimingSeries]]:
    """Return one series per benchmark. The benchmarks of a group run interleaved, each in a separate process."""
    names = [[f"{group_index}.{index}" for index in range(len(group))] for group_index, group in enumerate(groups)]
    benchmarks = {
        name: benchmark
        for group_names, group in zip(names, groups, strict=True)
        for name, benchmark in zip(group_names, group, strict=True)
    }
    entries = {
        name: TargetEntry(
            LayerProfileTarget(benchmark),
            benchmark.label,
            name.partition(".")[0],
            name,
            get_mode_status(benchmark, worker_config),
        )
        for name, benchmark in benchmarks.items()
    }
    engine = TimingEngine(entries, worker_config, update_progress)
    engine.measure_groups(list(names), _PROFILE_BUDGET, lambda groups: groups)
    return [[engine.series[name] for name in group_names] for group_names in names]


def build_profile_record(benchmark: BenchmarkSpec, series: TimingSeries) -> ProfileRecord:
    model = benchmark.model_instance.model
    key_fields = (
        benchmark.name,
        benchmark.model_instance.id,
        model.name,
        benchmark.phase,
        benchmark.mode.name,
        benchmark.batch_size,
    )
    layers = add_layer_timings(series.check_result, series.blocks) if series.status.ok else []
    stages = compute_stage_seconds(series.blocks) if series.status.ok else {}
    return ProfileRecord(*key_fields, series.status, model.arguments | benchmark.setting, layers, stages)
