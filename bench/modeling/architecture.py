"""Architecture detection from a model's layers and test forward passes. The result selects the default recipe."""

import math
from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from bench.config.recipe import Recipe
from bench.config.specs import ModelSpec, is_image_shape
from bench.modeling.adapters import PROBE_BATCH_SIZE
from bench.modeling.building import list_weight_layers
from bench.modeling.preprocessing import find_input_layer, scale_side_length
from bench.modeling.probing import inspect_weight_usage
from bench.modeling.reparameterization import list_hidden_linear_layers
from bench.modeling.state import use_probe_mode
from bench.registry.lookup import get_model_registry, is_user_model
from bench.storage.records import ArchitectureInfo, ModelFamily

_MIN_FEATURE_MAP_SIZE = 4  # Minimum height and width of the last feature map for training at a lower resolution.
_RESOLUTION_SCALES = (0.5, 0.75)
# Newton-Schulz iterations per Muon update. Each iteration multiplies the Gram matrix's rounding error by 12, so more
# than 3 are unstable in bfloat16.
NEWTON_SCHULZ_STEPS = 3
# Maximum of min(rows, columns) for muon_on="thin". The cost of a Muon update is quadratic in that dimension.
_MAX_THIN_MATRIX_DIM = 256
# Minimum `weight.shape[1]` of a hidden weight for Muon. A layer below this limit is the stem or is depthwise.
_MIN_INPUT_CHANNELS = 8
# Maximum ratio of one Muon step's FLOPs to the training FLOPs per sample. Above this ratio, `is_wide` is True.
_MAX_MUON_COST_IN_SAMPLES = 1024
_NORM_LAYER_TYPES = (nn.modules.batchnorm._BatchNorm, nn.GroupNorm)
# Minimum row count and column count of a weight matrix that is tested with `_has_outlier_singular_value`.
_MIN_MATRIX_SIZE = 8
_MAX_RANDOM_SINGULAR_VALUE_RATIO = 1.3
_MIN_TRAINED_FRACTION = 0.25
# Maximum `num_batches_tracked` of an untrained model. It is above 0 because test forward passes increment the counter.
_MAX_UNTRAINED_BATCHES = 10

OutputShapes = dict[nn.Module, list[torch.Size]]  # The output shapes of each layer, one per call.


def infer_architecture(
    model: nn.Module, input_shape: tuple[int, ...], train_flops: int, spec: ModelSpec
) -> ArchitectureInfo:
    has_batch_norm = any(isinstance(layer, _NORM_LAYER_TYPES) for layer in model.modules())
    is_declared_pretrained = bool(spec.pretrained or spec.weights or spec.normalization)
    may_be_trained = is_user_model(spec) or (bool(spec.arguments) and spec.reference not in get_model_registry())
    is_trained = is_declared_pretrained or (may_be_trained and _has_trained_weights(model))
    standard_layers = inspect_weight_usage(model, input_shape).standard_layers
    hidden_shapes = [
        (layer.out_features, layer.in_features) for layer in list_hidden_linear_layers(model, standard_layers)
    ]
    if not is_image_shape(input_shape):
        return ArchitectureInfo(has_batch_norm=has_batch_norm, is_trained=is_trained, hidden_shapes=hidden_shapes)
    output_shapes = _collect_output_shapes(model, input_shape)
    input_layer = find_input_layer(model, standard_layers, input_shape)
    return ArchitectureInfo(
        family=_classify_model_family(model, output_shapes, has_batch_norm),
        whitened_units=input_layer.out_features if input_layer else 0,
        can_shrink=_supports_lower_resolution(model, input_shape, output_shapes),
        has_batch_norm=has_batch_norm,
        depth=sum(map(len, output_shapes.values())),
        is_wide=count_muon_flops(list(model.parameters())) > _MAX_MUON_COST_IN_SAMPLES * train_flops,
        is_trained=is_trained,
        hidden_shapes=hidden_shapes,
    )


def _collect_output_shapes(model: nn.Module, input_shape: tuple[int, ...]) -> OutputShapes:
    output_shapes: OutputShapes = defaultdict(list)

    def record_output_shape(layer: nn.Module, inputs: object, outputs: object) -> None:
        if isinstance(outputs, Tensor):
            output_shapes[layer].append(outputs.shape)

    with use_probe_mode(model), ExitStack() as hooks:
        for layer in list_weight_layers(model):
            hooks.enter_context(layer.register_forward_hook(record_output_shape))
        model(torch.randn(PROBE_BATCH_SIZE, *input_shape))
    return output_shapes


def _classify_model_family(model: nn.Module, output_shapes: OutputShapes, has_batch_norm: bool) -> ModelFamily:
    layers = list(model.modules())
    # A convolution with non-overlapping windows is only a patch embedding.
    spatial_convs = [
        module for module in layers if isinstance(module, nn.Conv2d) and max(module.kernel_size) > min(module.stride)
    ]
    linear_shapes = [size for layer, sizes in output_shapes.items() if isinstance(layer, nn.Linear) for size in sizes]
    has_tokens = any(math.prod(size[:-1]) > PROBE_BATCH_SIZE for size in linear_shapes)
    if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in layers):
        return ModelFamily.OTHER
    if any(layer.groups == layer.in_channels > 1 for layer in spatial_convs):
        return ModelFamily.DEPTHWISE
    if has_tokens or any(isinstance(layer, nn.MultiheadAttention) for layer in layers):
        return ModelFamily.TOKEN_BASED
    if spatial_convs:
        return ModelFamily.CNN_WITH_BATCH_NORM if has_batch_norm else ModelFamily.CNN_WITHOUT_BATCH_NORM
    has_convolutions = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in layers)
    return ModelFamily.MLP if linear_shapes and not has_convolutions else ModelFamily.OTHER


def _supports_lower_resolution(model: nn.Module, input_shape: tuple[int, ...], output_shapes: OutputShapes) -> bool:
    spatial_convs = [layer for layer in output_shapes if isinstance(layer, nn.Conv2d) and max(layer.kernel_size) > 1]
    if (
        not spatial_convs
        or min(min(size[2:]) for layer in spatial_convs for size in output_shapes[layer]) < _MIN_FEATURE_MAP_SIZE
    ):
        return False
    channels, *spatial_shape = input_shape
    sizes = [
        [scale_side_length(length, resolution) for length in spatial_shape] for resolution in (1, *_RESOLUTION_SCALES)
    ]
    try:
        with use_probe_mode(model, training=True):
            return len({model(torch.randn(PROBE_BATCH_SIZE, channels, *size)).shape for size in sizes}) == 1
    except Exception:  # The model supports only one input size.
        return False


def _has_trained_weights(model: nn.Module) -> bool:
    """Return whether the BatchNorm counters or the singular values of the weights indicate that `model` is trained.

    From-scratch recipes reinitialize and rescale weights, which would destroy pretrained weights.
    """
    batch_counters = [buffer for name, buffer in model.named_buffers() if name.endswith("num_batches_tracked")]
    if any(counter > _MAX_UNTRAINED_BATCHES for counter in batch_counters):
        return True
    matrices = [layer.weight.detach().flatten(1).float() for layer in list_weight_layers(model)]
    tested_matrices = [matrix for matrix in matrices if min(matrix.shape) >= _MIN_MATRIX_SIZE]
    with use_probe_mode(model):
        trained_matrices = [matrix for matrix in tested_matrices if _has_outlier_singular_value(matrix)]
    return sum(map(Tensor.numel, trained_matrices)) > _MIN_TRAINED_FRACTION * sum(map(Tensor.numel, tested_matrices))


def _has_outlier_singular_value(matrix: Tensor) -> bool:
    """Return whether the largest singular value of `matrix` indicates training.

    The largest singular value of a random m x n matrix is about std * (√m + √n). A value above
    `_MAX_RANDOM_SINGULAR_VALUE_RATIO` times that estimate indicates training.
    """
    # Skip constant initializations such as zeros, ones or the identity.
    if not matrix.isfinite().all() or len(matrix.flatten()[:4096].unique()) < 32:
        return False
    centered = matrix - matrix.mean()
    max_singular_value = torch.svd_lowrank(centered, q=4, niter=4)[1][0]
    return bool(
        max_singular_value > _MAX_RANDOM_SINGULAR_VALUE_RATIO * centered.std() * sum(map(math.sqrt, matrix.shape))
    )


def select_muon_weights(weights: list[Tensor], recipe: Recipe) -> list[Tensor]:
    """Return the subset of `weights` that Muon updates. `weights` must be in the model's parameter order."""
    if recipe.optimizer != "muon":
        return []
    # A weight with one row is a scale or a position embedding, regardless of its number of dimensions.
    layer_weights = [weight for weight in weights if weight.ndim in (2, 4) and len(weight) > 1]
    if recipe.muon_on == "filters":
        return [weight for weight in layer_weights if weight.ndim == 4]
    hidden_weights = [weight for weight in layer_weights[:-1] if weight.shape[1] >= _MIN_INPUT_CHANNELS]
    if recipe.muon_on == "thin":
        return [weight for weight in hidden_weights if min(len(weight), weight[0].numel()) <= _MAX_THIN_MATRIX_DIM]
    return hidden_weights


def count_muon_flops(weights: list[Tensor]) -> int:
    """Return the FLOPs of one Muon step on all hidden matrices in `weights`."""
    matrices = select_muon_weights(weights, Recipe(optimizer="muon", muon_on="matrices"))
    dims = [sorted((len(weight), weight[0].numel())) for weight in matrices]
    return sum(2 * min_dim**2 * (2 * max_dim + 3 * NEWTON_SCHULZ_STEPS * min_dim) for min_dim, max_dim in dims)
