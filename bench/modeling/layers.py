"""Layers that registry models share, and weight initialization."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.config.recipe import Recipe
from bench.errors import make_unknown_name_error
from bench.modeling.building import list_weight_layers
from bench.modeling.probing import EMPTY_WEIGHT_USAGE, WeightUsage
from bench.modeling.state import use_probe_mode
from bench.registry.entries import ModelEntry

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "none": nn.Identity}
_WHITENING_EPS = 5e-4

_INITIALIZERS = {
    "normal": lambda weight: nn.init.normal_(weight, std=0.01),
    "unit-normal": nn.init.normal_,
    "xavier": nn.init.xavier_uniform_,
    "he": nn.init.kaiming_normal_,
}
# Minimum number of principal components (2 output channels each) for whitening a stem that cannot hold all of them.
_MIN_STEM_COMPONENTS = 8


def activation(name: str) -> nn.Module:
    """Create an activation layer by name.

    Args:
        name: One of "relu", "gelu", "sigmoid", "tanh" or "none".

    Returns:
        A new module. For "none" it is `nn.Identity`.

    Raises:
        BadInputError: If `name` is not a known activation.
    """
    if name not in _ACTIVATIONS:
        raise make_unknown_name_error("activation", str(name), _ACTIVATIONS)
    return _ACTIVATIONS[name]()


class Dropout(nn.Dropout):
    """A subclass of `nn.Dropout` that is several times faster on a CPU.

    On a CPU, torch generates one random number per element on a single thread. This layer generates one 64-bit number
    per four elements. On other devices and under `torch.compile`, it calls torch's implementation.

    Attributes:
        p: The probability that an element is zeroed. On a CPU its resolution is 1/65,536.
        inplace: Whether the input is modified in place.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply dropout in training mode.

        Args:
            input: A tensor of any shape.

        Returns:
            In training mode, `input` with random elements zeroed and the others scaled by `1 / (1 - p)`. In evaluation
            mode, `input` unchanged.
        """
        return _apply_fast_dropout(self, input)


def _apply_fast_dropout(layer: nn.Dropout, input: Tensor) -> Tensor:
    if not layer.training or layer.p in (0, 1) or torch.compiler.is_compiling() or not is_dense_on_cpu(input):
        return functional.dropout(input, layer.p, layer.training, layer.inplace)
    # Each 64-bit random number masks four elements, at a resolution of 1/65,536.
    element_count = input.numel()
    generator = np.random.SFC64(
        int(torch.empty((), dtype=torch.int64).random_())
    )  # SFC64 is 2x as fast as torch's RNG.
    random_values = torch.from_numpy(generator.random_raw((element_count + 3) // 4).view(np.int16)[:element_count])
    threshold = min(round(layer.p * 2**16) - 2**15, 2**15 - 1)
    mask = (
        torch.ge(random_values, threshold, out=random_values).view(input.shape).to(input.dtype).mul_(1 / (1 - layer.p))
    )
    return input.mul_(mask) if layer.inplace else input * mask


def is_dense_on_cpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is a dense floating-point CPU tensor, outside vmap and other function transforms."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.is_floating_point()
    return is_dense and tensor.device.type == "cpu" and not torch._C._are_functorch_transforms_active()


def use_fast_dropout(model: nn.Module) -> bool:
    """Patch the `forward` of each `nn.Dropout` in `model` to use the faster mask, without changing its type.

    Return whether any patched layer has a nonzero `p`.
    """
    dropout_layers = [layer for layer in model.modules() if type(layer) is nn.Dropout and "forward" not in vars(layer)]
    for layer in dropout_layers:
        vars(layer)["forward"] = partial(_apply_fast_dropout, layer)
    return any(layer.p for layer in dropout_layers)


@torch.no_grad()
def whiten_patches(stem: nn.Conv2d, images: Tensor) -> None:
    """Initialize a convolution in place with the leading whitened principal components of image patches.

    Each component is used with both signs, so that a following ReLU loses no information. Any remaining output
    channels keep their weights.

    Args:
        stem: The convolution to initialize. Its bias, if it has one, is set to center the outputs.
        images: A sample of preprocessed training images, of shape `(batch, channels, height, width)`.
    """
    component_count = min(stem.out_channels // 2, stem.weight[0].numel())
    if not component_count:
        return
    patches = functional.unfold(images, stem.kernel_size, stride=2).transpose(1, 2).flatten(0, 1)
    variances, eigenvectors = torch.linalg.eigh(patches.T.cov().view(patches.shape[1], -1))
    filters = (eigenvectors * (variances.clamp(min=0) + _WHITENING_EPS).rsqrt()).T[-component_count:]
    filters = torch.cat([filters, -filters])
    stem.weight[: len(filters)] = filters.view(-1, *stem.weight.shape[1:])
    if stem.bias is not None:
        stem.bias[: len(filters)] = -filters @ patches.mean(0)


@torch.no_grad()
def initialize_weights(
    entry: ModelEntry,
    model: nn.Module,
    recipe: Recipe,
    preprocessed_sample: Tensor,
    usage: WeightUsage = EMPTY_WEIGHT_USAGE,
) -> None:
    """Initialize `model` as `recipe.init` specifies. Masked or constrained weights keep their constructor values."""
    if recipe.init in ("model", "identity") and entry.initialise:
        entry.initialise(model, preprocessed_sample)
    elif recipe.init == "identity":
        _apply_identity_init(model, preprocessed_sample, usage)
    if recipe.init in _INITIALIZERS:
        for layer in [layer for layer in list_weight_layers(model) if _is_unconstrained(layer, usage)]:
            _INITIALIZERS[recipe.init](layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def _is_unconstrained(layer: nn.Module, usage: WeightUsage) -> bool:
    return usage.constrained.isdisjoint(layer.parameters())


def _apply_identity_init(model: nn.Module, images: Tensor, usage: WeightUsage) -> None:
    """Apply the initialization of `cnn` to any convolutional model: a whitening stem and Dirac filters."""
    dense_convs = [layer for layer in model.modules() if type(layer) is nn.Conv2d and layer.groups == 1]
    if not dense_convs or images.ndim != 4:
        return
    stem, *later_convs = dense_convs
    has_enough_channels = stem.out_channels >= 2 * min(stem.weight[0].numel(), _MIN_STEM_COMPONENTS)
    if (
        has_enough_channels
        and _is_unconstrained(stem, usage)
        and _is_randomly_initialized(stem)
        and _receives_unmodified_input(model, stem, images[:2])
    ):
        whiten_patches(stem, images)
    for layer in [layer for layer in later_convs if _is_unconstrained(layer, usage)]:
        if layer.out_channels > layer.in_channels and layer.weight.requires_grad and layer.weight.any():
            nn.init.dirac_(layer.weight[: layer.in_channels])


def _is_randomly_initialized(layer: nn.Conv2d) -> bool:
    """Return whether `layer` is trainable or has PyTorch's default initialization.

    A frozen layer may contain hand-designed filters. Default weights are distinct and bounded by 1 / sqrt(fan_in).
    """
    weight = layer.weight
    has_default_init = weight.abs().max() <= weight[0].numel() ** -0.5 and len(weight.unique()) > 0.9 * weight.numel()
    return weight.requires_grad or bool(has_default_init)


def _receives_unmodified_input(model: nn.Module, layer: nn.Module, images: Tensor) -> bool:
    layer_inputs: list[Tensor] = []
    with use_probe_mode(model), layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.extend(inputs)):
        model(images.clone())
    return len(layer_inputs) == 1 and torch.equal(layer_inputs[0], images)
