"""Hooks that adapt any model to take one tensor and return logits, without changing its layers or their names."""

import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bench.config.specs import ModelInstanceSpec, is_image_shape
from bench.errors import BadInputError, ModelError
from bench.modeling.state import use_probe_mode

PROBE_BATCH_SIZE = 2  # BatchNorm cannot train with a batch size of 1.
_OUTPUT_NAMES = ("logits", "out", "output", "pred", "preds", "last_hidden_state")
_EXAMPLE_BUFFER_PREFIX = "_bench_example_"


class ExampleInputs(NamedTuple):
    """The positional and keyword arguments of one example batch."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def from_value(cls, value: object) -> "ExampleInputs":
        if isinstance(value, Mapping):
            examples = cls((), dict(value))
        else:
            examples = cls(tuple(value) if isinstance(value, tuple | list) else (value,), {})
        if not examples.tensors:
            raise BadInputError(
                f"example_inputs contains no batched tensor (got {type(value).__name__}). "
                "Pass a tensor, or a tuple or dict of tensors."
            )
        return examples

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(tuple(self)) if isinstance(leaf, Tensor) and leaf.ndim]

    def is_batched(self, value: object) -> bool:
        """Return whether `value` is a tensor with the same batch dimension as the first tensor."""
        return isinstance(value, Tensor) and value.shape[:1] == self.tensors[0].shape[:1]


def load_example_inputs(spec: ModelInstanceSpec) -> ExampleInputs | None:
    return pickle.loads(spec.examples) if spec.examples else None


def register_example_input_hook(model: nn.Module, examples: ExampleInputs) -> None:
    """Register a pre-hook that replaces each input batch with `examples`, repeated to the same batch size."""
    leaves, tree_spec = pytree.tree_flatten(tuple(examples))
    batched_flags = list(map(examples.is_batched, leaves))
    example_count = len(examples.tensors[0])
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):  # Register `leaf` as a buffer, so that `model.to(device)` moves it.
            model.register_buffer(f"{_EXAMPLE_BUFFER_PREFIX}{index}", leaf.detach().cpu(), persistent=False)

    def substitute_inputs(module: nn.Module, args: tuple[Tensor], kwargs: object) -> Any:
        row_indices = torch.arange(len(args[0]), device=args[0].device) % example_count
        values = [getattr(module, f"{_EXAMPLE_BUFFER_PREFIX}{index}", leaf) for index, leaf in enumerate(leaves)]
        values = [
            value[row_indices] if is_batched else value for value, is_batched in zip(values, batched_flags, strict=True)
        ]
        return pytree.tree_unflatten(values, tree_spec)

    model.register_forward_pre_hook(substitute_inputs, with_kwargs=True, prepend=True)


def register_grayscale_to_rgb_hook(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Expand grayscale inputs to 3 channels if the first layer of `model` is a convolution that expects RGB."""
    stem = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)), None)
    if is_image_shape(input_shape) and input_shape[0] == 1 and isinstance(stem, nn.Conv2d) and stem.in_channels == 3:
        # The expansion is a no-op if the model has already expanded its input to 3 channels.
        stem.register_forward_pre_hook(lambda _, inputs: inputs[0].expand(-1, 3, -1, -1))


def register_flatten_hook(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Register a pre-hook that flattens images if `model` fails on images but accepts flat vectors.

    This supports an MLP whose original training loop flattens the inputs.
    """

    def run_probe(inputs: Tensor) -> list[Tensor] | None:
        with suppress(Exception), use_probe_mode(model):
            return _select_float_tensors(pytree.tree_leaves(model(inputs)))
        return None

    is_convolutional = any(isinstance(layer, nn.Conv2d) for layer in model.modules())
    if (
        not is_image_shape(input_shape)
        or is_convolutional
        or run_probe(torch.zeros(PROBE_BATCH_SIZE, *input_shape)) is not None
    ):
        return
    # Recurrent and attention layers treat a 2D input as one sequence, so a NaN in one sample propagates to the next.
    vectors = torch.zeros(PROBE_BATCH_SIZE, math.prod(input_shape))
    vectors[0] = torch.nan
    outputs = run_probe(vectors)
    if outputs is not None and not any(tensor.ndim and tensor[-1].isnan().any() for tensor in outputs):
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(1), prepend=True)


def adapt_outputs(model: nn.Module, spec: ModelInstanceSpec) -> None:
    """Register a hook that converts the outputs of `model` to logits, if they need conversion.

    Training mode and eval mode are both probed, because their outputs may differ. Raises ModelError if the output shape
    does not match `spec`.
    """
    selections: dict[bool, _OutputSelection] = {}
    eval_weights = None
    returns_logits = True
    for training in (False, True):
        with use_probe_mode(model, training), torch.enable_grad():
            raw_output = model(torch.randn(PROBE_BATCH_SIZE, *spec.input_shape))
        candidates = _list_logit_candidates(raw_output, spec)
        index = _select_logits(candidates, eval_weights, spec)
        outputs = candidates[index]
        eval_weights = find_autograd_leaves(outputs)
        _validate_output_shape(outputs, spec)
        final_activation = (
            None if spec.allows_any_outputs or spec.num_outputs == 1 else _detect_final_activation(outputs)
        )
        selections[training] = _OutputSelection(index, final_activation)
        has_expected_shape = spec.allows_any_outputs or outputs.shape == (PROBE_BATCH_SIZE, spec.num_outputs)
        returns_logits = returns_logits and outputs is raw_output and has_expected_shape and not final_activation
    if not returns_logits:
        model.register_forward_hook(partial(_convert_to_logits, spec, selections))


class _OutputSelection(NamedTuple):
    candidate_index: int
    final_activation: str | None


def _list_logit_candidates(raw_output: Any, spec: ModelInstanceSpec) -> list[Tensor]:
    """Return the tensors in `raw_output` that may be the logits.

    In order of preference: the tensor with a name in `_OUTPUT_NAMES`, all tensors of the expected shape, or the first
    tensor.
    """
    if isinstance(raw_output, Tensor):
        return [raw_output]
    fields = raw_output if isinstance(raw_output, Mapping) else {n: getattr(raw_output, n, None) for n in _OUTPUT_NAMES}
    members = raw_output if isinstance(raw_output, Mapping) else getattr(raw_output, "__dict__", None)
    named_tensors = _select_float_tensors([fields.get(name) for name in _OUTPUT_NAMES])
    all_tensors = _select_float_tensors(pytree.tree_leaves(list(members.values()) if members else raw_output))
    if not (named_tensors or all_tensors):
        raise ModelError(
            f"{spec.model.name} returns {type(raw_output).__name__} without a floating-point tensor; "
            "it must return a tensor, "
            "a tuple or a dict with one, or an object with `logits`."
        )

    def filter_by_shape(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.shape[1:] == (spec.num_outputs,) and not spec.allows_any_outputs]

    return filter_by_shape(named_tensors)[:1] or filter_by_shape(all_tensors) or [*named_tensors, *all_tensors][:1]


def _select_float_tensors(values: list[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]


def _select_logits(candidates: list[Tensor], eval_weights: set[Tensor] | None, spec: ModelInstanceSpec) -> int:
    """Return the index of the logits in `candidates`.

    In training mode, this is the output whose autograd leaves best match `eval_weights`. The others are auxiliary.
    """
    if len(candidates) == 1:
        return 0
    if eval_weights is not None:
        differences = [len(find_autograd_leaves(candidate) ^ eval_weights) for candidate in candidates]
        return differences.index(min(differences))
    first, *others = [
        tensor if _detect_final_activation(tensor) == "softmax" else tensor.softmax(-1) for tensor in candidates
    ]
    if not all(torch.allclose(first, other, atol=1e-5) for other in others):
        raise ModelError(
            f"{spec.model.name} returns {len(candidates)} different tensors of shape {tuple(first.shape)}, "
            "so its logits are ambiguous; expected 1. Return a dict with the key `logits`."
        )
    return 0


def find_autograd_leaves(outputs: Tensor) -> set[Tensor]:
    """Return the leaf tensors that would receive a gradient from a backward pass through `outputs`."""
    return {node.variable for node in iter_autograd_nodes([outputs], set()) if hasattr(node, "variable")}


def iter_autograd_nodes(tensors: Iterable[Tensor], visited: set[Any]) -> Iterator[Any]:
    """Yield the autograd nodes behind `tensors` that are not in `visited`, and add them to it."""
    nodes = [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) is None or node in visited:
            continue
        visited.add(node)
        yield node
        nodes += [input_node for input_node, _ in node.next_functions]


def _validate_output_shape(outputs: Tensor, spec: ModelInstanceSpec) -> None:
    # A single logit is valid for binary classification.
    valid_widths = (1, 2) if spec.num_outputs == 2 else (spec.num_outputs,)
    sizes = [size for size in outputs.shape[1:] if size != 1] or [1]
    if not spec.allows_any_outputs and not (
        outputs.shape[:1] == (PROBE_BATCH_SIZE,) and len(sizes) == 1 and sizes[0] in valid_widths
    ):
        raise ModelError(
            f"{spec.model.name} returns shape {tuple(outputs.shape)} "
            f"for batch size {PROBE_BATCH_SIZE}; expected "
            f"({PROBE_BATCH_SIZE}, {spec.num_outputs}), with one column per output. "
            "Name the constructor's output count parameter `outputs` or `num_classes`."
        )


def _detect_final_activation(outputs: Tensor) -> str | None:
    """Return "softmax" or "sigmoid" if that activation produced `outputs`, else None.

    The activation must be inverted, because cross-entropy on probabilities trains poorly.
    """
    rows = outputs.detach().flatten(1) if outputs.ndim > 1 else outputs.detach()[:, None]
    if rows.shape[1] > 1 and rows.min() >= 0 and torch.allclose(rows.sum(1), rows.new_ones(()), atol=1e-5):
        return "softmax"
    node = outputs.grad_fn
    while node and node.name().startswith(("View", "Squeeze", "Reshape")):
        node = node.next_functions[0][0]
    return "sigmoid" if node and node.name().startswith("Sigmoid") else None


def _convert_to_logits(
    spec: ModelInstanceSpec,
    selections: dict[bool, _OutputSelection],
    module: nn.Module,
    inputs: tuple[Tensor],
    raw_output: Any,
) -> Tensor:
    index, final_activation = selections[module.training]
    candidates = _list_logit_candidates(raw_output, spec)
    # Clamp `index`: a correctness check may have disabled the auxiliary outputs, which shortens `candidates`.
    outputs = candidates[min(index, len(candidates) - 1)]
    if spec.allows_any_outputs:
        return outputs
    outputs = outputs.reshape(len(inputs[0]), -1)
    if final_activation == "softmax":
        outputs = outputs.float().clamp(min=1e-37).log()
    if final_activation == "sigmoid":
        outputs = outputs.float().logit(eps=1e-7)
    if outputs.shape[1] < spec.num_outputs:
        outputs = torch.cat([torch.zeros_like(outputs), outputs], 1)
    return outputs
