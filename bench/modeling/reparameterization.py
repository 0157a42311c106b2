"""Training-time reparameterizations that merge back into a linear layer: low-rank factors and input whitening."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.config.recipe import Recipe
from bench.errors import UnsupportedError
from bench.modeling.probing import GuardedWeight

_MIN_DIM_TO_RANK_RATIO = 4  # Minimum value of min(in_features, out_features) / rank.

# Maximum number of DCT coefficients per image to whiten. The cost of the eigendecomposition is cubic in that number.
_MAX_WHITENED_FEATURES = 8192
_MAX_DETAIL_SAMPLES = 2000  # Maximum number of images from which the variances of the high frequencies are estimated.


class _LowRankLinear(nn.Linear):
    down: nn.Parameter
    up: nn.Parameter

    @property
    def weight(self) -> Tensor | GuardedWeight:  # type: ignore[override]
        """The merged weight in eval mode, where PyTorch's transformer layers read it.

        In training mode this is a GuardedWeight, because a write to the merged weight would be lost.
        """
        return GuardedWeight(self.up, (self.out_features, self.in_features)) if self.training else self.up @ self.down

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(functional.linear(input, self.down), self.up, self.bias)


def list_hidden_linear_layers(model: nn.Module, standard_layers: Sequence[nn.Linear]) -> list[nn.Linear]:
    """Return the layers in `standard_layers` that are neither the first nor the last nn.Linear of `model`."""
    linear_layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    return [layer for layer in linear_layers[1:-1] if layer in standard_layers]


def compute_parameter_reduction(out_features: int, in_features: int, rank: int) -> int:
    """Return the number of parameters that factorizing at `rank` saves, or 0 if the layer is too narrow."""
    is_wide = 0 < _MIN_DIM_TO_RANK_RATIO * rank <= min(out_features, in_features)
    return out_features * in_features - rank * (out_features + in_features) if is_wide else 0


def factorize_layers(layers: Sequence[nn.Linear], rank: int) -> None:
    for layer in layers:
        out_features, in_features = layer.weight.shape
        if not compute_parameter_reduction(out_features, in_features, rank):
            continue
        # Reuse the first `rank` columns to preserve the scale of the layer's initialization.
        up = layer.weight.detach()[:, :rank] * math.sqrt(in_features / rank)
        del layer.weight
        layer.__class__ = _LowRankLinear
        layer.down = nn.Linear(in_features, rank, bias=False).weight
        layer.up = nn.Parameter(up)


def merge_factors(model: nn.Module) -> None:
    """Convert each factorized layer of `model` back to an nn.Linear whose weight is the product of its factors."""
    for layer in model.modules():
        if type(layer) is _LowRankLinear:
            weight = nn.Parameter((layer.up @ layer.down).detach())
            del layer.down, layer.up
            layer.__class__ = nn.Linear  # type: ignore[assignment]
            layer.register_parameter("weight", weight)


class WhiteningTransform(nn.Module):
    """Projects pixels onto their leading principal components, scaled to damped unit variance.

    A separable DCT first selects the low frequencies. This reduces the covariance matrix from 3072 x 3072 to a few
    hundred rows and columns, and makes the projection cheap relative to the model. The buffers `down` and `across` are
    the vertical and horizontal DCT bases.
    """

    down: Tensor
    across: Tensor
    matrix: Tensor
    offset: Tensor

    def __init__(self, sample: Tensor, recipe: Recipe, centered: bool = True) -> None:
        """Fit the transform on `sample`.

        If `centered` is False, subtract only a constant gray level, so that it can be merged into a layer without a
        bias.
        """
        super().__init__()
        _, height, width, channels = sample.shape
        self.register_buffer("down", _build_dct_basis(height, recipe.frequencies).T.contiguous() / 255)
        self.register_buffer("across", torch.kron(_build_dct_basis(width, recipe.frequencies), torch.eye(channels)))
        feature_count = len(self.down) * self.across.shape[1]
        if feature_count > _MAX_WHITENED_FEATURES:
            raise UnsupportedError(
                f"whitening {feature_count:,} values exceeds the limit of {_MAX_WHITENED_FEATURES:,}; "
                f"reduce the count with --set frequencies=N (got frequencies={recipe.frequencies})"
            )
        coarse = torch.cat([self.project_coarse(chunk) for chunk in sample.split(1000)])
        variances, eigenvectors = torch.linalg.eigh(coarse.T.cov().view(feature_count, feature_count))
        variances = variances.clamp(min=0)
        trailing_count = feature_count - count_leading_components((channels, height, width), recipe)
        # `recipe.damping` is defined for 32 x 32 images, and a component's variance grows with the pixel count.
        self.damping = recipe.damping * height * width / 1024
        self.mean_variance = (variances / (variances + self.damping))[trailing_count:].mean().clamp(min=1e-12)
        scaled_eigenvectors = eigenvectors * self.compute_scales(variances)
        self.trailing = scaled_eigenvectors[:, :trailing_count]  # Only DetailTransform reads `trailing`.
        self.register_buffer("matrix", scaled_eigenvectors[:, trailing_count:].clone())
        self.gray_level = 0.0 if centered else float(sample[:1000].float().mean()) / 255
        self.gray_image = None if centered else torch.full(sample[:1].shape, 255 * self.gray_level)
        mean = coarse.mean(0) if self.gray_image is None else self.project_coarse(self.gray_image)[0]
        self.register_buffer("offset", -mean @ self.matrix)

    def compute_scales(self, variances: Tensor) -> Tensor:
        return ((variances + self.damping) * self.mean_variance).rsqrt()

    def project_coarse(self, batch: Tensor) -> Tensor:
        return _apply_separable_dct(batch, self.down, self.across).flatten(1)

    def forward(self, batch: Tensor) -> Tensor:
        return torch.addmm(self.offset, self.project_coarse(batch), self.matrix)


class DetailTransform(nn.Module):
    """Projects pixels onto what a WhiteningTransform omits: its trailing components and the high frequencies.

    Together, the two transforms are invertible. The high frequencies of natural images are nearly uncorrelated once the
    color channels are decorrelated, so they are only scaled.
    """

    down: Tensor
    across: Tensor
    trailing: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self, sample: Tensor, whiten: WhiteningTransform) -> None:
        super().__init__()
        sample = sample[:_MAX_DETAIL_SAMPLES]
        _, height, width, channels = sample.shape
        pixels = sample[: _MAX_DETAIL_SAMPLES // 10].reshape(-1, channels).float()
        color_basis = torch.linalg.eigh(pixels.T.cov().view(channels, channels))[1].contiguous()
        self.coarse_rows, self.coarse_columns = len(whiten.down), whiten.across.shape[1]
        self.register_buffer("down", _build_dct_basis(height, 0).T.contiguous() / 255)
        self.register_buffer("across", torch.kron(_build_dct_basis(width, 0), color_basis))
        # The low-frequency block is also in the decorrelated color basis.
        trailing = color_basis.T @ whiten.trailing.unflatten(0, (-1, channels))
        self.register_buffer("trailing", trailing.flatten(0, 1))
        variances, mean = torch.var_mean(self._project(sample), 0)
        scale = whiten.compute_scales(variances)
        scale[: self.trailing.shape[1]] = 1  # The trailing components are already scaled.
        if whiten.gray_image is not None:
            mean = self._project(whiten.gray_image)[0]
        self.register_buffer("scale", scale)
        self.register_buffer("offset", -mean * scale)

    def _project(self, batch: Tensor) -> Tensor:
        coefficients = _apply_separable_dct(batch, self.down, self.across)
        upper, lower = coefficients[:, : self.coarse_rows], coefficients[:, self.coarse_rows :]
        coarse, right = upper[..., : self.coarse_columns], upper[..., self.coarse_columns :]
        return torch.cat([coarse.flatten(1) @ self.trailing, right.flatten(1), lower.flatten(1)], 1)

    def forward(self, batch: Tensor) -> Tensor:
        return torch.addcmul(self.offset, self._project(batch), self.scale)


def _apply_separable_dct(batch: Tensor, vertical_basis: Tensor, horizontal_basis: Tensor) -> Tensor:
    """Return DCT coefficients with shape (batch, vertical frequencies, horizontal frequencies * channels)."""
    return torch.bmm(vertical_basis.expand(len(batch), -1, -1), batch.flatten(2).float()) @ horizontal_basis


def _build_dct_basis(length: int, frequencies: int) -> Tensor:
    """Return the lowest `frequencies` orthonormal DCT-II basis vectors as columns, or all if `frequencies` is 0."""
    pixel_centers = torch.arange(length)[:, None] + 0.5
    frequency_indices = torch.arange(min(frequencies or length, length))
    basis = torch.cos(math.pi / length * pixel_centers * frequency_indices)
    return basis / basis.norm(dim=0)


def count_leading_components(input_shape: Sequence[int], recipe: Recipe) -> int:
    """Return the number of leading components that whitening retains for an image of `input_shape`."""
    channels, *sides = input_shape
    feature_count = channels * math.prod(min(recipe.frequencies or side, side) for side in sides)
    return min(recipe.components or feature_count, feature_count)


def count_detail_epochs(recipe: Recipe) -> int:
    """Return the number of final epochs that also train on the detail components."""
    return max(round(recipe.detail_fraction * recipe.epochs), 1) if recipe.detail_fraction else 0
