"""Optimizers and learning rate schedules, including Muon (Jordan et al., 2024) and a centering preconditioner."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.config.modes import Mode
from bench.config.recipe import Recipe
from bench.device import resolve_mode_dtype, uses_fast_kernels
from bench.modeling.architecture import NEWTON_SCHULZ_STEPS, select_muon_weights
from bench.modeling.probing import EMPTY_WEIGHT_USAGE, WeightUsage

_RUNNING_MEAN_MOMENTUM = 0.2

# Coefficients of the quintic iteration of Jordan et al. (2024), which maps every singular value toward 1.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MAX_SIDE_STREAMS = 6  # The maximum number of CUDA streams for Muon's updates. Each allocates a cuBLAS workspace.

ParameterGroup = dict[str, Any]  # An element of `Optimizer.param_groups`.


class CenteringPreconditioner:
    """Updates each linear layer as if its inputs were centered.

    After a ReLU all inputs are non-negative, so their mean is the dominant direction of the layer's curvature. The
    layer W x + b equals W (x - mean) + c. The optimizer updates W and c, while the model stores W and b.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.layers = [layer for layer in layers if layer.bias is not None]
        self.running_means = [layer.bias.new_zeros(layer.in_features) for layer in self.layers]
        self.batch_means = [torch.zeros_like(mean) for mean in self.running_means]
        for layer, batch_mean in zip(self.layers, self.batch_means, strict=True):
            layer.register_forward_pre_hook(partial(_record_batch_mean, batch_mean), with_kwargs=True)

    @contextmanager
    def use_centered_parameters(self) -> Iterator[None]:
        """Convert the biases and weight gradients to the centered parametrization during an optimizer step."""
        centered_layers = []
        with torch.no_grad():
            for layer, mean, batch_mean in zip(self.layers, self.running_means, self.batch_means, strict=True):
                # The forward pass did not use this layer.
                if layer.weight.grad is None or layer.bias.grad is None:
                    continue
                # `batch_mean` may have overflowed in float16.
                mean.lerp_(batch_mean.nan_to_num(0.0, 0.0, 0.0), _RUNNING_MEAN_MOMENTUM)
                layer.weight.grad.addr_(layer.bias.grad, mean, alpha=-1)
                layer.bias.addmv_(layer.weight, mean)
                centered_layers.append((layer, mean))
        yield
        with torch.no_grad():
            for layer, mean in centered_layers:
                layer.bias.addmv_(layer.weight, mean, alpha=-1)


def _record_batch_mean(batch_mean: Tensor, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
    if layer.training:
        inputs = args[0] if args else kwargs["input"]
        batch_mean.copy_(inputs.detach().reshape(-1, len(batch_mean)).mean(0))


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum. If `weight_decay` is None, each weight is rescaled to a fixed norm.

    `torch.optim.Muon` accepts only 2D weights and always iterates in bfloat16, which most CPUs emulate.
    """

    # With this flag, GradScaler sets `grad_scale` and `found_inf` on each step instead of synchronizing with the host.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor | None = None

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: Tensor,
        momentum: float,
        dtype: torch.dtype,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        # Squared gradients underflow in float16.
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        _apply_update_to_weights(self._step_weight, [weight for weight in group["params"] if weight.grad is not None])

    def _step_weight(self, weight: Tensor) -> None:
        assert weight.grad is not None
        velocity = self.state[weight]["momentum_buffer"]
        if self.found_inf is None:
            self._apply_update(weight, velocity, weight.grad)
            return
        new_weight = weight.clone()
        new_velocity = velocity.clone()
        self._apply_update(new_weight, new_velocity, weight.grad / self.grad_scale)
        overflowed = self.found_inf > 0
        weight.copy_(torch.where(overflowed, weight, new_weight))
        velocity.copy_(torch.where(overflowed, velocity, new_velocity))

    def _apply_update(self, weight: Tensor, velocity: Tensor, gradient: Tensor) -> None:
        (group,) = self.param_groups
        torch.add(gradient, velocity, alpha=group["momentum"], out=velocity)
        # Move the channel dimension last to match the weight's memory layout, so that reshaping does not copy.
        update = gradient.add(velocity, alpha=group["momentum"]).movedim(1, -1)
        if group["weight_decay"] is None:
            weight.mul_(math.sqrt(len(weight)) / weight.norm().clamp(min=1e-12))
            update_scale = 1.0
        else:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            # This scale makes the per-unit update magnitude independent of the weight's shape.
            update_scale = math.sqrt(max(len(weight) / weight[0].numel(), 1))
        direction = orthogonalize_matrix(update.flatten(1).to(self.dtype)).reshape(update.shape).float()
        weight.addcmul_(direction.movedim(-1, 1), group["lr"], value=-update_scale)


def _apply_update_to_weights(update_fn: Callable[[Tensor], None], weights: list[Tensor]) -> None:
    """Call `update_fn` on each weight, on parallel streams during CUDA graph capture.

    The kernels for one weight are too small to saturate a GPU.
    """
    if not (weights and weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        for weight in weights:
            update_fn(weight)
        return
    main_stream = torch.cuda.current_stream()
    side_streams = [torch.cuda.Stream() for _ in weights[:_MAX_SIDE_STREAMS]]
    for side_stream in side_streams:
        side_stream.wait_stream(main_stream)
    for weight, side_stream in zip(weights, itertools.cycle(side_streams)):
        with torch.cuda.stream(side_stream):
            update_fn(weight)
    for side_stream in side_streams:
        main_stream.wait_stream(side_stream)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Orthogonalize `matrix` with Newton-Schulz iterations on its smaller Gram matrix.

    Only two matrix products involve the larger dimension.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    gram = matrix @ matrix.T
    # The Gram matrix's norm bounds the largest singular value more tightly than its trace, which saves an iteration.
    square_norm = gram.float().norm() + 1e-14
    gram = gram / square_norm
    product = None
    for iteration in range(NEWTON_SCHULZ_STEPS):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor * square_norm.rsqrt() if product is None else factor @ product
        if iteration < NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrix


class OptimizerGroup:
    """The optimizers and the gradient scaler. All state is allocated eagerly, so that it can be saved and restored."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        recipe: Recipe,
        mode: Mode,
        device: torch.device,
        usage: WeightUsage = EMPTY_WEIGHT_USAGE,
    ) -> None:
        dtype = resolve_mode_dtype(mode, device)
        self.mode = mode
        self.fused = uses_fast_kernels(mode, device)
        self.learning_rates = torch.zeros(2, device=device)  # The current values of `lr` and `muon_lr`.
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.scaler.scale(self.learning_rates)  # The first call allocates the scaler's tensors.

        weights = [weight for weight in parameters if weight.requires_grad]
        # Exclude constrained weights: orthogonalization overwrites the zeros of a masked update, and Muon rescales
        # filters.
        muon_params = [weight for weight in select_muon_weights(weights, recipe) if weight not in usage.constrained]
        # A whitened or factorized layer has no `weight` parameter.
        centered_layers = [layer for layer in usage.standard_layers if "weight" in layer._parameters]
        self.centering = CenteringPreconditioner(centered_layers if recipe.centering else [])
        other_params = [weight for weight in weights if not any(weight is muon_param for muon_param in muon_params)]
        self.name = "adamw" if recipe.optimizer == "muon" and not muon_params else recipe.optimizer
        self.optimizers: list[torch.optim.Optimizer] = []
        self.torch_param_groups: list[ParameterGroup] = []
        if muon_params:
            weight_decay = None if recipe.muon_on == "filters" else recipe.muon_decay or recipe.weight_decay
            self.optimizers.append(Muon(muon_params, self.learning_rates[1], recipe.momentum, dtype, weight_decay))
        if other_params:
            self.optimizers.append(_create_torch_optimizer(other_params, recipe, self.learning_rates[0], self.fused))
            self.torch_param_groups = self.optimizers[-1].param_groups

    def step(self, learning_rates: Tensor) -> None:
        """Update the weights with `learning_rates`, and reset the gradients."""
        self.learning_rates.copy_(learning_rates)
        for group in self.torch_param_groups:
            if not self.fused:  # An unfused optimizer would read a tensor `lr` once per weight, so pass a float.
                group["lr"] = learning_rates[0].item()
            # PyTorch requires `capturable` during a capture, and warns if it is set outside one.
            if self.mode.graph:
                group["capturable"] = torch.cuda.is_current_stream_capturing()
        with self.centering.use_centered_parameters():
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
                optimizer.zero_grad()
        self.scaler.update()

    def get_state_tensors(self) -> dict[str, Tensor]:
        tensors = {f"centering.{param_index}": mean for param_index, mean in enumerate(self.centering.running_means)}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for param_index, param_state in optimizer.state_dict()["state"].items():
                tensors |= {
                    f"optimizer.{optimizer_index}.{param_index}.{name}": tensor for name, tensor in param_state.items()
                }
        scale = getattr(self.scaler, "_scale", None)
        growth_tracker = getattr(self.scaler, "_growth_tracker", None)
        if scale is not None and growth_tracker is not None:  # Both are None if the scaler is disabled.
            tensors |= {"scaler.scale": scale, "scaler.growth": growth_tracker}
        return tensors


def _create_torch_optimizer(weights: list[Tensor], recipe: Recipe, lr: Tensor, fused: bool) -> torch.optim.Optimizer:
    # Disable weight decay for biases, normalization layers, and weights that a gradient hook may partially freeze.
    decay_params = {weight for weight in weights if weight.ndim > 1 and not weight._backward_hooks}
    groups: list[ParameterGroup] = [
        {"params": [weight for weight in weights if weight in decay_params], "weight_decay": recipe.weight_decay},
        {"params": [weight for weight in weights if weight not in decay_params], "weight_decay": 0.0},
    ]
    groups = [group | {"lr": lr} for group in groups if group["params"]]
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=recipe.momentum > 0, fused=fused)
        if recipe.momentum:
            for weight in weights:
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    optimizer_class = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    adam = optimizer_class(groups, betas=(0.9, 0.99 if recipe.optimizer == "muon" else 0.999), fused=fused)
    for weight in weights:
        adam.state[weight] = {
            "step": torch.zeros((), device=weight.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return adam


def compute_lr_schedule(recipe: Recipe, steps_per_epoch: int, epoch: int) -> Tensor:
    """Return `lr` and `muon_lr` for each step of `epoch`, with shape (steps_per_epoch, 2)."""
    total_steps = recipe.epochs * steps_per_epoch
    step = torch.arange(steps_per_epoch) + epoch * steps_per_epoch
    lr_factor = torch.ones(steps_per_epoch)
    if recipe.schedule == "linear":
        warmup_factor = (step + 1) / max(recipe.warmup * total_steps, 1)
        decay_factor = (total_steps - step) / ((1 - max(recipe.warmup, recipe.hold)) * total_steps)
        lr_factor = torch.minimum(warmup_factor, decay_factor).clamp(max=1)
    return lr_factor[:, None] * torch.tensor([recipe.lr, recipe.muon_lr])
