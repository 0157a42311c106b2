"""The numerics check of an optimized mode against the eager fp32 reference implementation.

The reference uses eager fp32, contiguous tensors, unfused optimizers and batches gathered on the host.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from bench.config.modes import FP32, REFERENCE_MODE, Mode
from bench.config.recipe import Recipe
from bench.device import CPU, create_autocast_context, force_eager, is_out_of_memory, resolve_mode_dtype
from bench.errors import OptimizedModeError
from bench.modeling.optimization import make_forward_fn
from bench.modeling.preprocessing import Preprocessor
from bench.modeling.state import disable_randomness, fill_zero_weights, preserve_model_state, use_seed
from bench.training.optimizers import OptimizerGroup
from bench.training.step import TrainStep

NamedTensors = Mapping[str, Tensor]  # The keys are the labels used in error messages.
_VARIANT_DISTANCE_FACTOR = 3
_NORM_FLOOR_FRACTION = 1e-3  # Fraction of the total norm that is added to each tensor's norm.

_REFERENCE_NAME = "the reference implementation"
_NOISY_VARIANT_COUNT = 5
# The float16 loss scales, tried in descending order until the gradients are finite. GradScaler also starts at 2**16.
_LOSS_SCALES = [2.0**power for power in range(16, -1, -4)]
_CHECK_LEARNING_RATE = 0.01
_CHECK_UNIT_COUNT = 8
_UPDATE_TOLERANCE = 0.01
# The maximum relative error of Muon's update in bfloat16. No other optimizer computes in half precision.
_BFLOAT16_MUON_TOLERANCE = 0.3


def check_tensors_close(
    actual: NamedTensors,
    expected: NamedTensors,
    tolerance: float,
    reference_name: str,
    variants: Iterable[NamedTensors] = (),
) -> None:
    """Raise unless each tensor in `actual` matches `expected` within `tolerance`, relative to its norm.

    Sensitivity to rounding depends on the model. `variants` are equally valid reference results, and their distance
    from `expected` widens the tolerance. They are evaluated lazily, only while an error exceeds the tolerance.
    `reference_name` names the source of `expected` in the error message.
    """
    norms = _compute_tensor_norms(expected.values())
    if not norms.isfinite().all():  # The reference itself diverged, so no comparison is possible.
        return
    norms += _NORM_FLOOR_FRACTION * norms.norm()
    errors = _compute_tensor_distances(actual, expected)
    allowed_errors = tolerance * norms
    variant_iter = iter(variants)
    while not (errors <= allowed_errors).all():
        if (variant := next(variant_iter, None)) is None:
            worst_index = int((errors - allowed_errors).div(norms).nan_to_num(torch.inf).argmax())
            raise OptimizedModeError(
                _format_tensor_mismatch(
                    list(expected)[worst_index],
                    reference_name,
                    errors[worst_index],
                    allowed_errors[worst_index],
                    norms[worst_index],
                )
            )
        allowed_errors = torch.fmax(
            allowed_errors, tolerance * norms + _VARIANT_DISTANCE_FACTOR * _compute_tensor_distances(variant, expected)
        )


def _compute_tensor_distances(values: NamedTensors, expected: NamedTensors) -> Tensor:
    return _compute_tensor_norms(values[name] - tensor for name, tensor in expected.items())


def _compute_tensor_norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([tensor.norm() for tensor in tensors]).cpu()


def _format_tensor_mismatch(name: str, reference_name: str, error: Tensor, allowed_error: Tensor, norm: Tensor) -> str:
    if not error.isfinite():
        return f"{name} are not finite, unlike those of {reference_name}"
    return f"{name} differ from those of {reference_name} by {error / norm:.1%} (tolerance {allowed_error / norm:.1%})"


@dataclass(frozen=True)
class _DtypeTolerances:
    noise: float  # The relative noise injected into reference passes; at least the rounding error of the dtype.
    # The maximum errors of the outputs and of the gradients, as fractions of the reference tensor's norm. `gradients`
    # is larger, because they change discontinuously when rounding flips a ReLU or a max.
    outputs: float
    gradients: float


_TOLERANCES_BY_DTYPE = {
    torch.float32: _DtypeTolerances(noise=1e-5, outputs=1e-3, gradients=0.02),
    torch.float16: _DtypeTolerances(noise=1e-3, outputs=5e-3, gradients=0.05),
    torch.bfloat16: _DtypeTolerances(noise=4e-3, outputs=0.02, gradients=0.1),
}


@dataclass(frozen=True)
class PassSpec:
    """A forward pass on one batch, followed by a backward pass if `targets` is set."""

    model: nn.Module
    forward: Callable[[Tensor], Tensor]  # The forward function of `model` in `mode`.
    preprocessor: Preprocessor
    mode: Mode
    batch: Tensor
    targets: Tensor | None = None
    loss_fn: Callable[[Tensor, Tensor], Tensor] | None = None  # Called with (outputs, targets).
    resolution: float = 1.0


def check_step(step: TrainStep) -> None:
    """Raise OptimizedModeError unless the batch, outputs, gradients and update of `step` match the reference."""
    batch_indices = step.get_batch_indices()
    if step.loader.storage_device.type != "cpu":
        host_batch = step.loader.stream_samples(batch_indices.cpu(), CPU)
        device_batch = step.loader.gather_samples(batch_indices).cpu()
        if not torch.equal(device_batch, host_batch):
            mismatch_count = int((device_batch != host_batch).sum())
            raise OptimizedModeError(
                f"the batch differs from that of {_REFERENCE_NAME} in {mismatch_count:,} of {host_batch.numel():,} "
                f"values when it is gathered on {step.loader.storage_device}; expected identical values"
            )
    with use_seed(0, step.device):
        batch, targets = step.loader.load_batch(batch_indices)
    check_pass(
        PassSpec(
            step.model,
            step.forward,
            step.preprocessor,
            step.mode,
            batch,
            targets,
            step.task.compute_loss,
            step.resolution,
        )
    )
    _check_optimizer_update(step)


def check_evaluation(step: TrainStep) -> None:
    """Raise unless the eval-mode outputs match the reference implementation.

    Eval mode can use different kernels, and the validation and test metrics depend on them.
    """
    batch = step.loader.gather_samples(step.get_batch_indices()).to(step.device)
    step.model.eval()
    for mode in dict.fromkeys([step.mode.eager, FP32]):  # Validation runs in the first mode, and the test in FP32.
        check_pass(PassSpec(step.model, make_forward_fn(step.model, mode), step.preprocessor, mode, batch))


def check_pass(pass_spec: PassSpec) -> None:
    """Raise OptimizedModeError unless the outputs and gradients match the reference. Preserves the model's state."""
    tolerances = _TOLERANCES_BY_DTYPE[resolve_mode_dtype(pass_spec.mode, pass_spec.batch.device)]
    seeds = range(1, _NOISY_VARIANT_COUNT + 1)
    with preserve_model_state(pass_spec.model):
        fill_zero_weights(pass_spec.model)
        pass_spec, (outputs, gradients) = _run_reference_pass_with_oom_retry(pass_spec)
        actual_outputs, actual_gradients = _run_optimized_pass(pass_spec)
        variants = (_run_reference_pass(replace(pass_spec, targets=None), seed, tolerances.noise)[0] for seed in seeds)
        check_tensors_close(actual_outputs, outputs, tolerances.outputs, _REFERENCE_NAME, variants)
        if gradients := _select_comparable_gradients(gradients, pass_spec):
            variants = (_run_reference_pass(pass_spec, seed, tolerances.noise)[1] for seed in seeds)
            check_tensors_close(actual_gradients, gradients, tolerances.gradients, _REFERENCE_NAME, variants)


def _select_comparable_gradients(gradients: NamedTensors, pass_spec: PassSpec) -> NamedTensors:
    """Return `gradients`, excluding layers with only 1D parameters when AMP runs on a CPU.

    A CPU accumulates LayerNorm's gradient in bfloat16, which loses most of its magnitude on a large batch. That error
    is inherent to the dtype, and the injected noise does not reproduce it.
    """
    if pass_spec.batch.device.type != "cpu" or not pass_spec.mode.amp:
        return gradients
    matrix_labels = {
        _format_layer_label("gradients", name) for name, weight in pass_spec.model.named_parameters() if weight.ndim > 1
    }
    return {label: gradient for label, gradient in gradients.items() if label in matrix_labels}


def _run_reference_pass_with_oom_retry(pass_spec: PassSpec) -> tuple[PassSpec, tuple[NamedTensors, NamedTensors]]:
    """Run the reference pass, halving the batch after each out-of-memory error.

    A batch that fits in GPU memory in half precision may not fit in fp32. Returns the PassSpec used and its result.
    """
    while True:
        try:
            return pass_spec, _run_reference_pass(pass_spec)
        except RuntimeError as error:
            half_size = len(pass_spec.batch) // 2
            if not is_out_of_memory(error) or half_size < 2:
                raise
        pass_spec = replace(
            pass_spec,
            batch=pass_spec.batch[:half_size],
            targets=None if pass_spec.targets is None else pass_spec.targets[:half_size],
        )


def _run_optimized_pass(pass_spec: PassSpec) -> tuple[NamedTensors, NamedTensors]:
    if resolve_mode_dtype(pass_spec.mode, pass_spec.batch.device) != torch.float16:
        return _run_warmed_up_pass(pass_spec, 1.0)
    for scale in _LOSS_SCALES:
        outputs, gradients = _run_warmed_up_pass(pass_spec, scale)
        if all(gradient.isfinite().all() for gradient in gradients.values()):
            break
    return outputs, gradients


def _run_warmed_up_pass(pass_spec: PassSpec, loss_scale: float) -> tuple[NamedTensors, NamedTensors]:
    for _ in range(pass_spec.mode.warmup_call_count):
        with _use_deterministic_pass(pass_spec, seed=0):
            result = _compute_outputs_and_gradients(pass_spec, loss_scale)
    return result


def _run_reference_pass(pass_spec: PassSpec, seed: int = 0, noise: float = 0.0) -> tuple[NamedTensors, NamedTensors]:
    with (
        _use_deterministic_pass(pass_spec, seed),
        _use_contiguous_layout(pass_spec.model, pass_spec.preprocessor),
        _inject_rounding_noise(pass_spec.model, noise),
        force_eager(),
    ):
        return _compute_outputs_and_gradients(replace(pass_spec, mode=REFERENCE_MODE, forward=pass_spec.model))


@contextmanager
def _inject_rounding_noise(model: nn.Module, noise: float) -> Iterator[None]:
    """Simulate rounding error with relative `noise` on the weights, the module outputs and their gradients."""

    def add_noise(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value * (1 + noise * torch.randn_like(value))
        return value

    if not noise:
        yield
        return
    for weight in model.parameters():
        weight.data.copy_(add_noise(weight.data))
    with register_module_forward_hook(lambda module, inputs, outputs: add_noise(outputs)):
        yield


def _compute_outputs_and_gradients(pass_spec: PassSpec, loss_scale: float = 1.0) -> tuple[NamedTensors, NamedTensors]:
    device = pass_spec.batch.device
    with (
        torch.set_grad_enabled(pass_spec.targets is not None),
        create_autocast_context(device, resolve_mode_dtype(pass_spec.mode, device)),
    ):
        # Clone the batch, because a model may modify its input in place.
        outputs = pass_spec.forward(pass_spec.preprocessor(pass_spec.batch.clone(), pass_spec.resolution))
    # Copy the outputs, because a CUDA graph overwrites them.
    named_outputs = {"the outputs": outputs.detach().to(torch.float32, copy=True)}
    if pass_spec.targets is None or pass_spec.loss_fn is None:
        return named_outputs, {}
    (pass_spec.loss_fn(outputs, pass_spec.targets) * loss_scale).backward()
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense() / loss_scale
        for name, weight in pass_spec.model.named_parameters()
        if weight.requires_grad
    }
    return named_outputs, _group_tensors_by_layer("gradients", gradients)


def _group_tensors_by_layer(quantity: str, tensors: dict[str, Tensor]) -> NamedTensors:
    """Concatenate the tensors of each layer.

    A bias is grouped with its weight, because before a normalization layer its gradient is only rounding error.
    """
    layers = defaultdict(list)
    for name, tensor in tensors.items():
        layers[_format_layer_label(quantity, name)].append(tensor.flatten())
    return {label: torch.cat(parts) for label, parts in layers.items()}


def _format_layer_label(quantity: str, weight_name: str) -> str:
    layer = weight_name.rpartition(".")[0]
    return f"the {quantity} of layer {layer}" if layer else f"the {quantity}"


@contextmanager
def _use_deterministic_pass(pass_spec: PassSpec, seed: int) -> Iterator[None]:
    """Disable randomness, or seed it where it cannot be disabled, and restore the model's state on exit."""
    with (
        preserve_model_state(pass_spec.model),
        use_seed(seed, pass_spec.batch.device),
        disable_randomness(pass_spec.model),
    ):
        yield


@contextmanager
def _use_contiguous_layout(model: nn.Module, preprocessor: Preprocessor) -> Iterator[None]:
    """Temporarily convert `model` and `preprocessor` to the contiguous memory format.

    The conversion is in place, because not every model can be copied. On exit, the weights point to their original
    storage, whose addresses a CUDA graph may have captured.
    """
    channels_last = preprocessor.channels_last
    cudnn_benchmark = torch.backends.cudnn.benchmark
    original_data = [(weight, weight.data) for weight in model.parameters() if weight.ndim == 4]
    try:
        preprocessor.channels_last = False
        for weight, data in original_data:
            weight.data = data.clone(memory_format=torch.contiguous_format)
        torch.backends.cudnn.benchmark = False  # Autotuning would take longer than the single pass.
        yield
    finally:
        preprocessor.channels_last = channels_last
        torch.backends.cudnn.benchmark = cudnn_benchmark
        for weight, data in original_data:
            weight.data = data


def _check_optimizer_update(step: TrainStep) -> None:
    # An optimizer updates all units identically, so check only `_CHECK_UNIT_COUNT` units of one weight per shape.
    weights_by_shape = {
        weight.shape: (name, weight) for name, weight in step.model.named_parameters() if weight.requires_grad
    }
    weights = {
        name: torch.atleast_1d(weight.detach())[:_CHECK_UNIT_COUNT] for name, weight in weights_by_shape.values()
    }
    actual = _compute_optimizer_update(weights, step.recipe, step.mode, step.device)
    expected = _compute_optimizer_update(weights, step.recipe, REFERENCE_MODE, step.device)
    is_bfloat16_muon = step.recipe.optimizer == "muon" and step.dtype == torch.bfloat16
    check_tensors_close(
        actual, expected, _BFLOAT16_MUON_TOLERANCE if is_bfloat16_muon else _UPDATE_TOLERANCE, _REFERENCE_NAME
    )


def _compute_optimizer_update(
    weights: dict[str, Tensor], recipe: Recipe, mode: Mode, device: torch.device
) -> NamedTensors:
    """Return the second optimizer update of copies of `weights`, with the same seeded gradients in every mode."""
    weight_copies = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
    optimizers = OptimizerGroup(weight_copies.values(), recipe, mode, device)

    def run_optimizer_step(seed: int, gradient_scale: float = 1.0) -> None:
        with use_seed(seed, device):
            for copy in weight_copies.values():
                gradient = optimizers.scaler.scale(gradient_scale * torch.randn(copy.shape, device=device))
                copy.grad = torch.empty_like(copy).copy_(gradient)
        optimizers.step(torch.full((2,), _CHECK_LEARNING_RATE))

    run_optimizer_step(seed=0)
    previous_weights = {name: copy.detach().clone() for name, copy in weight_copies.items()}
    if optimizers.scaler.is_enabled():
        run_optimizer_step(seed=0, gradient_scale=torch.inf)  # A step that overflows must be a no-op.
    run_optimizer_step(seed=1)
    return _group_tensors_by_layer(
        "updates", {name: copy.detach() - previous_weights[name] for name, copy in weight_copies.items()}
    )
