"""The training and inference callables that are timed, and their benchmark target."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from bench.config.specs import BenchmarkSpec, Phase, is_image_shape
from bench.device import (
    create_autocast_context,
    force_eager,
    format_allocator_settings,
    format_dtype,
    get_synchronize_fn,
    resolve_mode_dtype,
)
from bench.errors import UnsupportedError
from bench.modeling import winograd
from bench.modeling.adapters import PROBE_BATCH_SIZE
from bench.modeling.building import build_model
from bench.modeling.optimization import make_forward_fn, move_to_device, verify_compilation
from bench.modeling.preprocessing import ImageNormalizer, Preprocessor
from bench.modeling.probing import EMPTY_WEIGHT_USAGE, WeightUsage, inspect_weight_usage
from bench.modeling.state import seed_everything, use_probe_mode
from bench.registry.lookup import is_user_model, load_model_entry
from bench.storage.checkpoints import PixelScaling
from bench.timing.targets import TargetRunner
from bench.timing.timer import make_timer
from bench.training.cuda_graphs import capture_inference, capture_step
from bench.training.numerics import PassSpec, check_pass, check_step
from bench.training.step import BatchLoader, TrainStep

_SYNTHETIC_BATCH_COUNT = 2
_BATCH_NORM_SAMPLE_COUNT = 16


@dataclass
class Workload:
    model: nn.Module
    call: Callable[[], object]
    # The computation of `call` without a CUDA graph, so that allocations are observable.
    eager_call: Callable[[], object]
    get_persistent_tensors: Callable[[], list[Tensor]]  # Returns the tensors that stay allocated between calls.
    check: Callable[[], None]  # Raises if the results differ from the eager reference implementation.
    compute_output_error: Callable[[], float] | None = None  # Returns the relative error of the outputs against fp32.
    step: TrainStep | None = None
    notes: Sequence[str] = ()
    channels_last: bool = False


def build_workload(benchmark: BenchmarkSpec, device: torch.device) -> Workload:
    seed_everything(0)
    model = build_model(load_model_entry(benchmark.model_instance.model), benchmark.model_instance)
    with force_eager():  # Applies to the calls that capture a CUDA graph.
        return make_model_workload(model, benchmark, device)


def make_model_workload(model: nn.Module, benchmark: BenchmarkSpec, device: torch.device) -> Workload:
    """Return a workload that runs all of `model` at full resolution on random samples.

    Recipe options that reduce the work per step are disabled, because the timing must represent the model itself.
    """
    input_shape = benchmark.model_instance.input_shape
    preprocessor, samples = _generate_random_samples(
        input_shape, max(benchmark.batch_size * _SYNTHETIC_BATCH_COUNT, _BATCH_NORM_SAMPLE_COUNT)
    )
    is_training = benchmark.phase is Phase.TRAIN
    if benchmark.mode.winograd and (
        unsupported_reason := winograd.find_unsupported_reason(model, input_shape, benchmark.batch_size, is_training)
    ):
        raise UnsupportedError(unsupported_reason)
    workload_factory: Callable[..., Workload]
    if is_training:
        needs_weight_usage = benchmark.recipe.optimizer == "muon" and is_user_model(benchmark.model_instance.model)
        workload_factory = partial(
            _make_training_workload,
            usage=inspect_weight_usage(model, input_shape) if needs_weight_usage else EMPTY_WEIGHT_USAGE,
        )
    else:
        workload_factory = partial(_make_inference_workload, copies_input=_detect_input_mutation(model, input_shape))
    notes = move_to_device(model, preprocessor, input_shape, benchmark.mode, device, is_training)
    workload = workload_factory(model, preprocessor, samples, benchmark, device)
    return replace(
        workload,
        notes=[*notes, *workload.notes],
        channels_last=isinstance(preprocessor, ImageNormalizer) and preprocessor.channels_last,
    )


def _detect_input_mutation(model: nn.Module, input_shape: tuple[int, ...]) -> bool:
    with use_probe_mode(model):
        # A standard deviation of 10 is large enough to detect in-place clamping.
        original = 10 * torch.randn(PROBE_BATCH_SIZE, *input_shape)
        model(inputs := original.clone())
    return not torch.equal(inputs, original)


def _generate_random_samples(input_shape: tuple[int, ...], sample_count: int) -> tuple[Preprocessor, np.ndarray]:
    rng = np.random.default_rng(0)
    if not is_image_shape(input_shape):
        return Preprocessor(), rng.standard_normal((sample_count, *input_shape), np.float32)
    channels, height, width = input_shape
    preprocessor = ImageNormalizer(PixelScaling([0.5] * channels, [0.25] * channels))
    return preprocessor, rng.integers(256, size=(sample_count, height, width, channels), dtype=np.uint8)


def _make_training_workload(
    model: nn.Module,
    preprocessor: Preprocessor,
    samples: np.ndarray,
    benchmark: BenchmarkSpec,
    device: torch.device,
    usage: WeightUsage,
) -> Workload:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UnsupportedError("the model has no trainable parameters; expected at least 1 with requires_grad=True")
    if benchmark.batch_size == 1 and any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()
    ):
        raise UnsupportedError("BatchNorm cannot train with batch_size=1; expected a batch size of at least 2")
    # The cost of a step is independent of the learning rate. A learning rate of 1e-6 avoids both divergence and
    # fitting the random labels.
    recipe = replace(
        benchmark.recipe,
        epochs=1,
        batch_size=benchmark.batch_size,
        lr=1e-6,
        muon_lr=1e-6,
        first_resolution=1.0,
        centering=False,
        schedule="constant",
    )
    targets = benchmark.task.generate_random_targets(len(samples), benchmark.model_instance.num_outputs)
    batches = BatchLoader(samples, np.arange(len(samples)), targets, recipe, benchmark.mode, device)
    step = TrainStep(model, preprocessor, batches, benchmark.task, recipe, benchmark.mode, usage)
    step.begin_epoch(seed=0, epoch=0)
    return Workload(
        model=model,
        call=capture_step(step) if benchmark.mode.graph else step,
        eager_call=step,
        get_persistent_tensors=lambda: list(step.get_state_tensors().values()),
        check=lambda: check_step(step),
        step=step,
    )


def _make_inference_workload(
    model: nn.Module,
    preprocessor: Preprocessor,
    samples: np.ndarray,
    benchmark: BenchmarkSpec,
    device: torch.device,
    copies_input: bool,
) -> Workload:
    mode = benchmark.mode
    dtype = resolve_mode_dtype(mode, device)
    # With the initial BatchNorm statistics, a deep model would overflow float16.
    if dtype == torch.float16:
        update_bn([preprocessor(torch.from_numpy(samples[:_BATCH_NORM_SAMPLE_COUNT]).to(device))], model)
    raw_batch = torch.from_numpy(samples[: benchmark.batch_size]).to(device)
    batch = preprocessor(raw_batch)
    model.eval()
    forward = make_forward_fn(model, mode)

    def run_forward() -> Tensor:
        with torch.no_grad(), create_autocast_context(device, dtype):
            return forward(batch.clone() if copies_input else batch)

    def compute_output_error() -> float:
        with torch.no_grad(), force_eager():
            reference_outputs = model(batch.clone())
        return float(
            (run_forward().float() - reference_outputs).abs().max() / reference_outputs.abs().max().clamp(min=1e-12)
        )

    return Workload(
        model=model,
        call=capture_inference(run_forward, model, device) if mode.graph else run_forward,
        eager_call=run_forward,
        get_persistent_tensors=lambda: [batch, *model.state_dict().values()],
        check=lambda: check_pass(PassSpec(model, forward, preprocessor, mode, raw_batch)),
        compute_output_error=compute_output_error,
        notes=["The model modifies its input in place, so each timed call first copies it."] if copies_input else [],
    )


def measure_peak_memory(workload: Workload, device: torch.device) -> int | None:
    """Return the peak tensor memory of a step in bytes: weights, optimizer state, activations and gradients."""
    persistent_bytes = sum(
        tensor.nbytes
        for tensor in [*workload.get_persistent_tensors(), *_list_tensors_outside_state_dict(workload.model)]
    )
    if device.type == "cuda":
        allocated_before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        workload.eager_call()
        return persistent_bytes + torch.cuda.max_memory_allocated(device) - allocated_before
    if device.type != "cpu":  # MPS does not track peak memory.
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Suppress the profiler's log messages on stderr.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        workload.eager_call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    byte_deltas = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return persistent_bytes + max(itertools.accumulate(byte_deltas, initial=0))


def _list_tensors_outside_state_dict(model: nn.Module) -> list[Tensor]:
    """Return the tensors of `model` that are not in its state dict, such as masks and caches."""
    state_dict_ids = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    tensors_by_id = {id(value): value for value in [*model.buffers(), *attributes] if isinstance(value, Tensor)}
    return [
        tensor
        for tensor_id, tensor in tensors_by_id.items()
        if tensor_id not in state_dict_ids and tensor.layout is torch.strided
    ]


@dataclass(frozen=True)
class BenchmarkMetadata:
    """The `BenchmarkResult` fields that are measured once. The field names must match that class."""

    dtype: str
    notes: list[str]
    peak_memory_bytes: int | None
    output_error: float | None
    memory_format: str
    threads: int
    allocator: str | None
    optimizer: str | None


@dataclass(frozen=True)
class ModelTarget:
    benchmark: BenchmarkSpec

    @property
    def has_slow_setup(self) -> bool:
        return bool(self.benchmark.mode.compiler)

    def create_runner(self, device: torch.device) -> TargetRunner:
        mode = self.benchmark.mode
        workload = build_workload(self.benchmark, device)
        timer = make_timer(workload.call, device)

        def validate_workload() -> BenchmarkMetadata:
            with nullcontext() if mode.compiler else force_eager():
                return _validate_workload(self.benchmark, workload, device)

        if not mode.compiler:
            with force_eager():
                timer.time_calls(mode.warmup_call_count)
            return TargetRunner(timer, validate_workload, call_context=force_eager)
        with verify_compilation(mode) as compilation:
            seconds_per_call = timer.time_calls(mode.warmup_call_count)
        compilation.seconds = mode.warmup_call_count * max(seconds_per_call - timer.time_calls(1), 0)
        return TargetRunner(timer, validate_workload, compilation, _forbid_recompilation)


def _forbid_recompilation() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("fail_on_recompile")


def _validate_workload(benchmark: BenchmarkSpec, workload: Workload, device: torch.device) -> BenchmarkMetadata:
    """Validate `workload` against the eager reference implementation and return its metadata."""
    # The CUDA graphs of torch.compile allocate during capture, so the peak of a later call excludes their memory.
    is_peak_unobservable = benchmark.mode.compiler_uses_cuda_graphs and device.type == "cuda"
    peak_bytes = None if is_peak_unobservable else measure_peak_memory(workload, device)
    output_error = workload.compute_output_error() if workload.compute_output_error else math.nan
    workload.check()
    # GPU errors surface at the next synchronization. Raise them here so that the next benchmark does not fail instead.
    get_synchronize_fn(device)()
    return BenchmarkMetadata(
        dtype=format_dtype(resolve_mode_dtype(benchmark.mode, device)),
        notes=list(workload.notes),
        peak_memory_bytes=peak_bytes,
        output_error=output_error if math.isfinite(output_error) else None,
        memory_format="channels_last" if workload.channels_last else "contiguous_format",
        threads=torch.get_num_threads(),
        allocator=format_allocator_settings() if device.type == "cpu" else None,
        optimizer=workload.step.optimizers.name if workload.step else None,
    )
