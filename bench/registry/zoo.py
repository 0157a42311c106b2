"""Registry entries for timm and torchvision models, adapted to the dataset's resolution."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.config.specs import PretrainedInputConfig
from bench.errors import BadInputError, BenchError, format_error, make_unknown_name_error
from bench.registry.entries import ModelEntry

_STEM_NOTE = (
    "Keeps its ImageNet stem, which shrinks a small image at once and so loses accuracy; "
    "`resnet18` shows the same kind of network with a stem for small images."
)
_MODIFICATIONS_ATTRIBUTE = "_bench_alterations"
_MIN_BATCH_NORM_MOMENTUM = 0.1
_PATCH_GRID_SIZE = 8  # The target number of patches along each side of an image.
_IMAGENET_CLASSES = 1000
_TOTAL_STRIDE = 32
_IMAGENET_PATCH_SIZE = 16
_MIN_LARGE_IMAGE_SIZE = 128  # Minimum of max(height, width), in pixels, at which a timm model keeps its patch size.


def list_modifications(model: nn.Module) -> list[str]:
    """Return a description of each change that this module made to the zoo's original `model`."""
    return [change for layer in model.modules() for change in vars(layer).get(_MODIFICATIONS_ATTRIBUTE, [])]


def _record_modification(model: nn.Module, description: str) -> nn.Module:
    vars(model).setdefault(_MODIFICATIONS_ATTRIBUTE, []).append(description)
    return model


def _choose_patch_size(image_size: int) -> int:
    """Return the largest patch size that divides `image_size` and gives about 8 patches per side, at most 16.

    ImageNet's patch size of 16 would reduce a small image to four tokens. The target size is at least 2, because a
    single pixel carries too little information for a token.
    """
    target_size = max(image_size // _PATCH_GRID_SIZE, 2)
    if target_size >= _IMAGENET_PATCH_SIZE:
        return _IMAGENET_PATCH_SIZE
    return max(size for size in range(1, target_size + 1) if image_size % size == 0)


def _adapt_zoo_model(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """Adapt `model` to short training schedules and to inputs of `shape`.

    ConvNeXt and VGG downsample by 2 five times without padding, so a small image must be upsampled for them.
    """
    # MobileNet's BatchNorm momentum of 0.01 would leave the running statistics stale after a short schedule.
    batch_norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    if low_momentum_layers := [
        layer for layer in batch_norms if layer.momentum and layer.momentum < _MIN_BATCH_NORM_MOMENTUM
    ]:
        _record_modification(model, f"BatchNorm's momentum raised to {_MIN_BATCH_NORM_MOMENTUM}")
        for layer in low_momentum_layers:
            layer.momentum = _MIN_BATCH_NORM_MOMENTUM
    if min(shape[1:]) < _TOTAL_STRIDE:
        try:
            with torch.no_grad():
                model.eval()(torch.zeros(1, *shape))
        except RuntimeError:
            height, width = (max(side, _TOTAL_STRIDE) for side in shape[1:])
            model = nn.Sequential(nn.Upsample((height, width), mode="bilinear"), model)
            _record_modification(model, f"images enlarged to {height} x {width}")
    return model.train()


def create_timm_entry(name: str, pretrained: bool, unmodified: bool = False) -> ModelEntry:
    """Return the entry for the timm model `name`. If `unmodified` is true, keep its default patch size."""
    import timm

    architecture, config = _resolve_timm_name(name)
    if pretrained and not (config and config.has_weights):
        raise BadInputError(
            f"timm has no pretrained weights for {name}. "
            "Omit --pretrained, or select a model from `timm.list_pretrained()`."
        )
    # Models that timm marks with `fixed_input_size` take an `img_size` argument.
    has_fixed_input_size = bool(config and config.fixed_input_size)

    def build_model(input_shape: tuple[int, ...], outputs: int, download: bool, arguments: dict[str, Any]) -> nn.Module:
        channels, height, width = input_shape
        arguments |= {"in_chans": channels, "num_classes": outputs}
        if has_fixed_input_size:
            arguments = {"img_size": (height, width)} | arguments
        if download:
            return _adapt_zoo_model(_download_pretrained_model(name, arguments), input_shape)
        is_small = (
            has_fixed_input_size and max(height, width) < _MIN_LARGE_IMAGE_SIZE and not (unmodified or pretrained)
        )
        if is_small and "patch_size" not in arguments and _supports_patch_size(architecture):
            patch_size = _choose_patch_size(min(height, width))
            with suppress(TypeError):  # Some timm entry points reject the `patch_size` argument.
                return _record_modification(
                    _create_with_patch_size(architecture, patch_size, arguments), f"patches of {patch_size} pixels"
                )
        return _adapt_zoo_model(timm.create_model(architecture, **arguments), input_shape)

    def create_builder(download: bool) -> Callable[..., nn.Module]:
        return lambda input_shape, outputs=_IMAGENET_CLASSES, **arguments: build_model(
            input_shape, outputs, download, arguments
        )

    entry = _make_zoo_entry(f"timm:{name}", create_builder(download=pretrained), has_fixed_input_size)
    if not pretrained:
        return entry
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in _create_meta_model(architecture).modules())
    return replace(
        entry,
        build_architecture=create_builder(download=False),
        note="Fine-tuned from pretrained weights: not comparable with training from scratch.",
        pretrained_inputs=PretrainedInputConfig(tuple(config.mean), tuple(config.std), config.input_size[-1]),
        # Weights that precede a BatchNorm are scale-invariant. Pretraining increases their norm, which lowers the
        # effective learning rate.
        lr=3e-3 if has_batch_norm else 2e-4,
    )


@cache
def _resolve_timm_name(name: str) -> tuple[str, Any]:
    """Return the name under which timm builds `name` without network access, and its pretrained config."""
    import timm
    from huggingface_hub import hf_hub_download

    source, _, location = name.partition(":")
    if source not in ("hf-hub", "hf_hub", "local-dir"):
        if not timm.is_model(name):
            raise make_unknown_name_error(
                "timm model", name, timm.list_models(), "`timm.list_models()` lists all names."
            )
        try:
            return name, timm.models.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise BadInputError(f"timm:{name}: {error} `timm.list_pretrained()` lists the tags.") from error
    try:
        if source != "local-dir":
            repository, _, revision = location.partition("@")
            location = str(Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent)
        architecture = f"local-dir:{location}"
        return architecture, timm.models.PretrainedCfg(**_create_meta_model(architecture).pretrained_cfg)
    except Exception as error:
        raise BadInputError(
            f"The config.json of timm:{name} is not a readable timm config: {format_error(error)}"
        ) from error


def _make_zoo_entry(name: str, build: Callable[..., nn.Module], has_patches: bool) -> ModelEntry:
    zoo = name.partition(":")[0]
    return ModelEntry(name, build, f"from {zoo}", images_only=True, note="" if has_patches else _STEM_NOTE)


def _download_pretrained_model(name: str, arguments: Mapping[str, object]) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=True, **arguments)
    except OSError as error:
        raise BenchError(f"the weights of timm:{name} could not be downloaded ({format_error(error)})") from error


def _create_meta_model(name: str) -> Any:
    """Create the timm model `name` at its default size on the meta device, without allocating weights."""
    import timm

    with torch.device("meta"):
        return timm.create_model(name)


def _supports_patch_size(name: str) -> bool:
    parameters = inspect.signature(type(_create_meta_model(name))).parameters
    return "patch_size" in parameters


def _create_with_patch_size(name: str, patch_size: int, arguments: Mapping[str, Any]) -> nn.Module:
    import timm

    meta_model = _create_meta_model(name)
    if not isinstance(meta_model, timm.models.MlpMixer):
        return timm.create_model(name, patch_size=patch_size, **arguments)
    # MLP-Mixer entry points reject `patch_size`. Build the model for an image size that gives the same number of
    # default-size patches, then replace its stem.
    default_patch_size = meta_model.stem.patch_size[0]
    image_size = timm.layers.to_2tuple(arguments["img_size"])
    equivalent_size = tuple(side // patch_size * default_patch_size for side in image_size)
    with torch.random.fork_rng(devices=[]):
        model = timm.create_model(name, **{**arguments, "img_size": equivalent_size})
        stem = timm.layers.PatchEmbed(image_size, patch_size, arguments["in_chans"], model.embed_dim)
    stem.norm = model.stem.norm
    model.stem = stem
    for layer in model.modules():  # Reinitialize the weights as the constructor would for this patch size.
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.reset_parameters()
    model.init_weights()
    return model


def create_torchvision_entry(name: str, unmodified: bool = False) -> ModelEntry:
    from torchvision import models

    names = models.list_models(models)
    if name not in names:
        raise make_unknown_name_error(
            "torchvision model", name, names, "`torchvision.models.list_models()` lists all names."
        )

    def build(input_shape: tuple[int, ...], outputs: int = _IMAGENET_CLASSES, **arguments: Any) -> nn.Module:
        channels, height, width = input_shape
        image_size = min(height, width)
        if name.startswith("vit_") and (unmodified or name.endswith(f"_{_choose_patch_size(image_size)}")):
            model = models.get_model(name, num_classes=outputs, image_size=image_size, **arguments)
        elif name.startswith("vit_"):
            model = _build_vision_transformer(name, image_size, outputs, arguments)
        else:
            aux_arguments = {"aux_logits": False} if name in ("googlenet", "inception_v3") and not unmodified else {}
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                model = models.get_model(name, num_classes=outputs, **aux_arguments, **arguments)
            if aux_arguments:
                _record_modification(model, "no auxiliary classifier")
        if channels != 3:
            model = _record_modification(nn.Sequential(_GrayscaleToRGB(), model), "grey repeated in three channels")
        return _adapt_zoo_model(model, input_shape)

    return _make_zoo_entry(f"torchvision:{name}", build, name.startswith("vit_"))


def _build_vision_transformer(name: str, image_size: int, num_classes: int, arguments: Mapping[str, Any]) -> nn.Module:
    """Build the ViT `name` with a patch size suited to `image_size`, which torchvision's builders do not support."""
    from torchvision import models

    with torch.device("meta"):
        meta_model = models.get_model(name)
    layers = meta_model.encoder.layers
    dimensions = (len(layers), layers[0].num_heads, meta_model.hidden_dim, meta_model.mlp_dim)
    patch_size = _choose_patch_size(image_size)
    model = models.VisionTransformer(image_size, patch_size, *dimensions, num_classes=num_classes, **arguments)
    return _record_modification(model, f"patches of {patch_size} pixels")


class _GrayscaleToRGB(nn.Module):
    """Expands grayscale images to the three channels that torchvision's models require."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.expand(-1, 3, -1, -1)
