"""Isolating probe passes: seeding, redirecting CUDA calls to the CPU, and restoring model state."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.device import CPU, force_eager, preserve_rng_state

_MUTABLE_CONTAINER_TYPES = (dict, OrderedDict, list, set, deque)
_ZERO_WEIGHT_FILL_STD = 0.02


class CpuRedirect(TorchFunctionMode):
    """A mode in which every torch function takes and returns CPU tensors and uses the CPU's RNG."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if isinstance(device := kwargs.get("device"), int) or str(device).startswith(("cuda", "mps")):
            kwargs["device"] = CPU
        return _copy_to_cpu(func(*_copy_to_cpu(args), **_copy_to_cpu(kwargs)))


def move_to_cpu(model: nn.Module) -> None:
    """Move `model` to the CPU if its builder moved it to a GPU. A model on the meta device is not moved."""
    if any(map(_is_on_gpu, [*model.parameters(), *model.buffers()])):
        model.cpu()


def _copy_to_cpu(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, values) if any(map(_is_on_gpu, tree_leaves(values))) else values


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_cuda or value.is_mps)


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Restore the state of `model` on exit.

    Tensors keep their identity and storage, which optimizers and CUDA graphs reference. A parameter or buffer created
    by the first call is retained, as are the attributes that record its creation.
    """
    namespaces = [vars(layer) for layer in model.modules()]
    attributes = [value for namespace in namespaces for value in namespace.values()]
    containers = [
        (value, value.copy()) for value in [*namespaces, *attributes] if type(value) in _MUTABLE_CONTAINER_TYPES
    ]
    tensors = [
        value for value in [*model.parameters(), *model.buffers(), *attributes] if _is_materialized_tensor(value)
    ]
    saved_tensors = [(tensor, tensor.data, tensor.data.clone()) for tensor in tensors]
    gradients = [(parameter, parameter.grad, parameter.requires_grad) for parameter in model.parameters()]
    training_flags = [(layer, layer.training) for layer in model.modules()]
    state_names = _list_state_names(model)
    for parameter, _, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        if _list_state_names(model) <= state_names:
            for container, content in containers:
                _replace_container_content(container, content)
        for layer, training in training_flags:
            layer.training = training
        for tensor, storage, content in saved_tensors:
            # Skip unchanged tensors, because `copy_` raises on a tensor created by `expand`.
            if not torch.equal(storage, content):
                storage.copy_(content)
            tensor.data = storage
        for parameter, gradient, requires_grad in gradients:
            parameter.grad = gradient
            parameter.requires_grad = requires_grad


def fill_zero_weights(model: nn.Module) -> None:
    """Fill all-zero trainable weights with seeded random values before a probe.

    A zero-initialized head or residual branch would make all upstream gradients zero.
    """
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad and not weight.any():
            weight.data.copy_(_ZERO_WEIGHT_FILL_STD * torch.randn(weight.shape, generator=generator))


def _is_materialized_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not nn.parameter.is_lazy(value)


def _list_state_names(model: nn.Module) -> set[str]:
    return {name for name, _ in [*model.named_parameters(), *model.named_buffers()]}


def _replace_container_content(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(content)
    else:
        container.update(content)


def seed_everything(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed every RNG with `seed`, and restore the previous RNG states on exit."""
    with preserve_rng_state(device):
        seed_everything(seed)
        yield


@contextmanager
def use_probe_mode(model: nn.Module, training: bool = False, seed: int = 0) -> Iterator[None]:
    """Run eager CPU passes without gradients, and restore the state of `model` and of the RNGs on exit."""
    with preserve_model_state(model), use_seed(seed, CPU), force_eager(), torch.no_grad(), CpuRedirect():
        model.train(training)
        yield


def call_and_detect_randomness(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, bool]:
    """Return `forward(inputs)`, and whether the call advanced PyTorch's CPU RNG."""
    state = torch.get_rng_state()
    outputs = forward(inputs)
    return outputs, not torch.equal(state, torch.get_rng_state())


@contextmanager
def disable_randomness(model: nn.Module) -> Iterator[None]:
    """Set layers to eval mode, except those that use different kernels in eval mode than in training."""
    training_flags = {layer: layer.training for layer in model.modules()}
    dropout_rates = {layer: layer.dropout for layer in training_flags if isinstance(layer, nn.RNNBase)}
    try:
        for layer in training_flags:
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for an RNN in eval mode.
                layer.dropout = 0.0
            elif not hasattr(layer, "running_mean"):
                layer.training = False
        yield
    finally:
        for layer, training in training_flags.items():
            layer.training = training
        for rnn, dropout in dropout_rates.items():
            rnn.dropout = dropout
