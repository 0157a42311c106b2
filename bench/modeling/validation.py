"""Validating a user's model: diagnosing a failed forward pass, and detecting behavior that would invalidate results.

A cause is reported only if a call succeeds once that cause is removed.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bench.config.specs import is_image_shape
from bench.device import is_out_of_memory
from bench.errors import BenchError, ModelError, format_error, format_truncated_list
from bench.modeling.adapters import PROBE_BATCH_SIZE, find_autograd_leaves
from bench.modeling.constructors import VARIADIC_KINDS
from bench.modeling.state import use_probe_mode

_OUTPUT_RTOL = 1e-3  # Maximum of norm(actual - expected) / norm(expected) for two outputs to count as equal.

_COMMON_BATCH_SIZES = (1, 16, 32, 64, 100, 128)
_COMMON_IMAGE_SIZES = (28, 32, 64, 96, 128, 224, 227, 256, 299)
_MAX_PROBE_BATCH_SIZE = 1024
_MAX_PROBE_ELEMENTS = 10**7


def validate_parameter_registration(model: nn.Module, model_name: str, input_shape: tuple[int, ...]) -> None:
    """Raise ModelError if `model` uses unregistered weights, which would not be counted, trained or saved."""
    registered = set(model.parameters())
    with use_probe_mode(model, training=True), torch.enable_grad():
        unregistered = find_autograd_leaves(model(torch.randn(PROBE_BATCH_SIZE, *input_shape))) - registered
    if not unregistered:
        return
    for attribute, value in iter_user_attributes(model):
        leaves = tree_leaves(list(value) if isinstance(value, set) else value)
        layers = [leaf for leaf in leaves if isinstance(leaf, nn.Module)]
        is_dict = isinstance(value, Mapping)
        if any(weight in unregistered for layer in layers for weight in layer.parameters()):
            suggested_type = "nn.ModuleDict" if is_dict else "nn.ModuleList"
        elif any(isinstance(leaf, Tensor) and leaf in unregistered for leaf in leaves):
            suggested_type = (
                "nn.Parameter" if isinstance(value, Tensor) else f"nn.Parameter{'Dict' if is_dict else 'List'}"
            )
        else:
            continue
        raise ModelError(
            f"{model_name} stores weights in `{attribute}`, an unregistered {type(value).__name__}, "
            f"so they would not be counted, trained or saved. Use {suggested_type}."
        )
    # Ignore inputs and state tensors that only have requires_grad set.
    if any(isinstance(leaf, nn.Parameter) for leaf in unregistered):
        shapes = sorted(str(tuple(leaf.shape)) for leaf in unregistered if isinstance(leaf, nn.Parameter))
        raise ModelError(
            f"{model_name} uses weights that are not registered as parameters "
            f"(shapes {format_truncated_list(shapes, max_items=3)}), "
            "so they would not be counted, trained or saved. Create each layer in __init__, as an attribute."
        )


def iter_user_attributes(model: nn.Module) -> Iterator[tuple[str, object]]:
    builtin_attributes = vars(nn.Module()).keys()
    for path, layer in model.named_modules():
        for name, value in vars(layer).items():
            if name not in builtin_attributes:
                yield f"{path}.{name}".lstrip("."), value


def check_eval_mode(model: nn.Module, model_name: str, input_shape: tuple[int, ...]) -> list[str]:
    inputs = torch.randn(2 * PROBE_BATCH_SIZE, *input_shape)
    outputs = _compute_eval_outputs(model, inputs)
    if _has_output_mismatch(outputs, _compute_eval_outputs(model, inputs, seed=1)):
        return [
            f"{model_name} is random in evaluation mode, so its predictions vary and its metrics are likely degraded. "
            "Pass training=self.training to functional.dropout."
        ]
    with use_probe_mode(model):
        model(inputs.clone())
        if _has_output_mismatch(outputs, model(inputs.clone()).float()):
            return [
                f"{model_name} retains state between calls in evaluation mode, so its metrics and predictions "
                "depend on the "
                "order of the samples. Reset that state at the start of `forward`."
            ]
    perturbed_batch = torch.cat([inputs[:1], 3 * inputs[1:] + 1])
    if _has_output_mismatch(outputs[:1], _compute_eval_outputs(model, perturbed_batch)[:1]):
        return [
            f"In evaluation mode, {model_name}'s output for a sample depends on the other samples in its batch, "
            "so its metrics and predictions do too. Check for batch statistics, a wrong `dim` or a missing batch_first."
        ]
    return []


def check_state_dict_round_trip(
    model: nn.Module, model_factory: Callable[[], nn.Module], input_shape: tuple[int, ...]
) -> str:
    """Return why the state dict cannot restore `model`, or "" if a rebuilt model reproduces its outputs.

    This check runs before training so that no training time is wasted.
    """
    restored_model = model_factory()
    restored_model.load_state_dict(model.state_dict())
    inputs = torch.randn(PROBE_BATCH_SIZE, *input_shape)
    if not _has_output_mismatch(_compute_eval_outputs(model, inputs), _compute_eval_outputs(restored_model, inputs)):
        return ""
    restored_attributes = dict(iter_user_attributes(restored_model)) | dict(restored_model.named_buffers())
    tensors = [
        (name, value)
        for name, value in [*iter_user_attributes(model), *model.named_buffers()]
        if torch.is_tensor(value)
    ]
    unsaved_names = [
        f"`{name}`"
        for name, tensor in tensors
        if not torch.equal(tensor, restored_attributes.get(name, tensor))  # type: ignore[arg-type]
    ]
    return (
        f"a checkpoint would lack {', '.join(unsaved_names[:3]) or 'some of its state'}, "
        "so a restored model would return different outputs. Use register_buffer for that state"
    )


def _compute_eval_outputs(model: nn.Module, inputs: Tensor, seed: int = 0) -> Tensor:
    with use_probe_mode(model, seed=seed):
        return model(inputs.clone()).float()


def _has_output_mismatch(expected: Tensor, actual: Tensor) -> bool:
    return bool((expected - actual).norm() > _OUTPUT_RTOL * expected.norm())


def validate_forward_pass(model: nn.Module, model_name: str, input_shape: tuple[int, ...]) -> None:
    """Run `model` on random inputs of `input_shape`, in evaluation mode and in training mode.

    On failure, raise ModelError if the cause is identified, and BenchError otherwise.
    """
    for training in (False, True):
        try:
            has_batch_dimension = _has_batch_dimension(model, training, (PROBE_BATCH_SIZE, *input_shape), torch.float32)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if cause := next(_iter_failure_causes(model, input_shape, training, error), None):
                raise ModelError(f"{model_name} {cause}") from error
            raise BenchError(
                f"{format_error(error)} (on a batch of shape {(PROBE_BATCH_SIZE, *input_shape)})"
            ) from error
        if not has_batch_dimension and (cause := next(_iter_failure_causes(model, input_shape, training), None)):
            raise ModelError(f"{model_name} {cause}")
    _validate_stateless(model, model_name, input_shape)


def _has_batch_dimension(model: nn.Module, training: bool, batch_shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Return whether the output has one row per sample. With a wrong image size, view(-1, n) changes the row count."""
    with use_probe_mode(model, training):
        tensors = [leaf for leaf in tree_leaves(model(torch.rand(batch_shape).to(dtype))) if isinstance(leaf, Tensor)]
    return not tensors or any(tensor.shape[:1] == batch_shape[:1] for tensor in tensors)


def _iter_failure_causes(
    model: nn.Module, input_shape: tuple[int, ...], training: bool, error: Exception | None = None
) -> Iterator[str]:
    def can_run_batch(*batch_shape: int, dtype: torch.dtype = torch.float32) -> bool:
        try:
            return _has_batch_dimension(model, training, batch_shape, dtype)
        except Exception:
            return False

    if isinstance(error, TypeError) and (required_arguments := _format_required_arguments(model)):
        yield (
            f"requires {required_arguments} in `forward`, but a dataset provides only the inputs. Add a default value, "
            "or pass --example-inputs to measure size and speed."
        )
    has_embedding = any(isinstance(layer, nn.Embedding) for layer in model.modules())
    if has_embedding and can_run_batch(PROBE_BATCH_SIZE, 4, dtype=torch.int64):
        yield (
            "takes integer indices, such as tokens, but a dataset provides float32 inputs "
            f"of shape {input_shape}. "
            "Pass --example-inputs to measure its size and speed."
        )
    numbers_in_error = [int(number) for number in re.findall(r"\d+", str(error))]
    for batch_size in dict.fromkeys([*numbers_in_error, *_COMMON_BATCH_SIZES]):
        is_within_limits = 0 < batch_size <= min(_MAX_PROBE_BATCH_SIZE, _MAX_PROBE_ELEMENTS // math.prod(input_shape))
        if is_within_limits and can_run_batch(batch_size, *input_shape):
            yield (
                f"runs on a batch of {batch_size}, but not on one of {PROBE_BATCH_SIZE}. It must accept any "
                "batch size: "
                "read the batch size from the input, as in x.reshape(len(x), -1)."
            )
    if not is_image_shape(input_shape):
        return
    for image_size in _COMMON_IMAGE_SIZES:
        image_shape = (input_shape[0], image_size, image_size)
        if can_run_batch(PROBE_BATCH_SIZE, *image_shape) or can_run_batch(PROBE_BATCH_SIZE, math.prod(image_shape)):
            yield (
                f"runs on images of {image_size} x {image_size}, not {input_shape[1]} x {input_shape[2]}. "
                f"Pass --image-size {image_size}."
            )
    channels = 3 if input_shape[0] == 1 else 1
    for spatial_shape in [input_shape[1:], *((image_size, image_size) for image_size in _COMMON_IMAGE_SIZES)]:
        if can_run_batch(PROBE_BATCH_SIZE, channels, *spatial_shape):
            yield (
                f"runs on images of {(channels, *spatial_shape)}, not {input_shape}. "
                "Specify its channel count with --set, or add an `in_channels` parameter to its constructor."
            )


def _format_required_arguments(model: nn.Module) -> str:
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    named_parameters = [parameter for parameter in parameters if parameter.kind not in VARIADIC_KINDS]
    return ", ".join(f"`{parameter.name}`" for parameter in named_parameters if parameter.default is parameter.empty)


def _validate_stateless(model: nn.Module, model_name: str, input_shape: tuple[int, ...]) -> None:
    """Raise ModelError if state that persists between calls makes `model` fail.

    Like every trial, this runs two training steps and then evaluates with a different batch size.
    """
    initial_ids = _collect_tensor_ids(model)
    with use_probe_mode(model, training=True), torch.enable_grad():
        _run_training_pass(model, input_shape)
        stateful_paths = [
            path for path, tensor_ids in _collect_tensor_ids(model).items() if tensor_ids != initial_ids.get(path, [])
        ]
        try:
            _run_training_pass(model, input_shape)
            model.eval()
            with torch.no_grad():
                model(torch.randn(2 * PROBE_BATCH_SIZE, *input_shape))
        except Exception as error:
            if not stateful_paths or is_out_of_memory(error):
                raise
            raise ModelError(
                f"{model_name} stores a tensor in `{stateful_paths[0]}` and fails on a later call. "
                "That attribute persists between calls, but each batch contains different samples: "
                "reset it at the start of `forward`."
            ) from error


def _run_training_pass(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    model_output = model(torch.randn(PROBE_BATCH_SIZE, *input_shape))
    outputs = [leaf for leaf in tree_leaves(model_output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    torch.autograd.backward([output.sum() for output in outputs[:1]])


def _collect_tensor_ids(model: nn.Module) -> dict[str, list[int]]:
    """Return the ids of the tensors in each attribute and buffer of `model`, keyed by attribute path."""
    attributes = [*iter_user_attributes(model), *model.named_buffers()]
    return {path: [id(leaf) for leaf in tree_leaves(value) if isinstance(leaf, Tensor)] for path, value in attributes}
