"""Capture of a full step as one CUDA graph, verified against the eager step before use."""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bench.device import is_out_of_memory
from bench.errors import UnsupportedError, format_error
from bench.modeling.state import use_seed
from bench.training.numerics import NamedTensors, check_tensors_close
from bench.training.step import TrainStep

StepFn = Callable[[], object]
_EAGER_STEP_NAME = "the same step without a CUDA graph"
_CAPTURE_WARMUP_CALLS = 2
# The number of steps compared with eager execution. More than one detects a value that was frozen at capture time.
_CHECK_STEP_COUNT = 3
# The maximum relative errors of the weight updates and of the outputs or losses. Both are nonzero, because cuDNN
# reductions are nondeterministic.
_STEP_TOLERANCE, _OUTPUT_TOLERANCE = 0.1, 0.01
_EAGER_VARIANT_COUNT = 2


class CaptureError(UnsupportedError):
    """The step cannot be captured. If the failure occurred during capture, the process must not be reused."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the step cannot be captured as a CUDA graph: {reason}")


@dataclass(frozen=True)
class CapturedGraph:
    graph: torch.cuda.CUDAGraph
    # A graph stores only addresses, so this reference keeps the model, data and state tensors allocated.
    step_fn: StepFn
    result: object  # The return value of `step_fn`. Each replay overwrites its tensors.

    def __call__(self) -> object:
        self.graph.replay()
        return self.result


def capture_graph(step_fn: StepFn, model: nn.Module) -> CapturedGraph:
    """Capture `step_fn` as a CUDA graph. It must read and write only tensors with static addresses."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_CAPTURE_WARMUP_CALLS):  # Run lazy library initialization before the capture.
            step_fn()
        _check_capturable(step_fn, model)
    torch.cuda.current_stream().wait_stream(stream)
    with _use_private_cublas_workspace(), _translate_capture_errors(), torch.cuda.graph(graph, stream=stream):
        result = step_fn()
    return CapturedGraph(graph, step_fn, result)


def _check_capturable(step_fn: StepFn, model: nn.Module) -> None:
    """Raise CaptureError if `step_fn` synchronizes or modifies host state, before a capture can corrupt the process."""
    state_before = _get_host_state(model)
    debug_mode = torch.cuda.get_sync_debug_mode()
    # Suppress the warning that sync debug mode is a prototype.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        with _translate_capture_errors():
            step_fn()
    finally:
        torch.cuda.set_sync_debug_mode(debug_mode)
    state_after = _get_host_state(model)
    if changed_names := [name for name in state_after if state_before.get(name) != state_after[name]]:
        raise CaptureError(f"each call modifies {changed_names[0]} on the host, which a graph cannot replay")


def _get_host_state(model: nn.Module) -> dict[str, object]:
    generators = (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
    state: dict[str, object] = {"a random generator": pickle.dumps(generators)}
    for prefix, layer in model.named_modules(prefix="model"):
        state |= {f"{prefix}.{name}": value for name, value in vars(layer).items() if isinstance(value, int | float)}
    return state | {f"the address of {name}": buffer.data_ptr() for name, buffer in model.named_buffers("model")}


@contextmanager
def _translate_capture_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Ending a failed capture raises a second error that masks the original.
        cause = error.__context__ or error
        if is_out_of_memory(cause):
            raise torch.OutOfMemoryError(str(cause)) from error
        raise CaptureError(format_error(cause)) from error


@contextmanager
def _use_private_cublas_workspace() -> Iterator[None]:
    """Make cuBLAS allocate its workspace from the graph's private memory pool, as torch.compile does.

    Otherwise the workspace is in a cache that is cleared by torch.compile or when another graph is destroyed
    (pytorch/pytorch#193402).
    """
    torch._C._cuda_clearCublasWorkspaces()
    yield
    torch._C._cuda_clearCublasWorkspaces()


def capture_step(step: TrainStep) -> CapturedGraph:
    """Capture `step` and verify its losses and updates against eager execution. Preserves the training state."""
    if not step.loader.is_in_memory:
        raise CaptureError(
            f"its data is streamed from disk, because the {len(step.loader.train_indices):,} training samples exceed "
            f"the memory limit on {step.loader.storage_device}; a graph requires them in device memory"
        )
    initial_state = step.clone_state()

    def run_check_steps(step_fn: StepFn) -> tuple[NamedTensors, NamedTensors]:
        step.restore_state(initial_state)
        # With the same seed, a replay and an eager call generate the same random numbers, so dropout can stay enabled.
        with use_seed(0, step.device):
            for _ in range(_CHECK_STEP_COUNT):
                step_fn()
        weights = step.model.named_parameters()
        changes = [(weight.detach() - initial_state[f"model.{name}"]).flatten() for name, weight in weights]
        return {"the losses": step.loss_sum - initial_state["loss_sum"]}, {"the updates": torch.cat(changes)}

    losses, updates = run_check_steps(step)
    with use_seed(0, step.device):
        captured_graph = capture_graph(step, step.model)
    replayed_losses, replayed_updates = run_check_steps(captured_graph)
    check_tensors_close(
        replayed_losses,
        losses,
        _OUTPUT_TOLERANCE,
        _EAGER_STEP_NAME,
        (run_check_steps(step)[0] for _ in range(_EAGER_VARIANT_COUNT)),
    )
    check_tensors_close(
        replayed_updates,
        updates,
        _STEP_TOLERANCE,
        _EAGER_STEP_NAME,
        (run_check_steps(step)[1] for _ in range(_EAGER_VARIANT_COUNT)),
    )
    step.restore_state(initial_state)
    return captured_graph


def capture_inference(eager_fn: Callable[[], Tensor], model: nn.Module, device: torch.device) -> CapturedGraph:
    """Capture `eager_fn` and verify that the graph returns the same outputs."""

    def compute_outputs(step_fn: StepFn) -> NamedTensors:
        with use_seed(0, device):
            result = step_fn()
        assert isinstance(result, Tensor)
        return {"the outputs": result.to(torch.float32, copy=True)}

    captured_graph = capture_graph(eager_fn, model)
    check_tensors_close(compute_outputs(captured_graph), compute_outputs(eager_fn), _OUTPUT_TOLERANCE, _EAGER_STEP_NAME)
    return captured_graph
