"""The default recipe of each model family, and the selection of a model's base recipe."""

import math
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from bench.config.recipe import Recipe
from bench.registry.entries import ModelEntry
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ArchitectureInfo, ModelFamily

PLAIN_RECIPE = Recipe()
GENERAL_RECIPE = Recipe(
    batch_size=128,
    min_steps=32,
    optimizer="adamw",
    lr=2e-3,
    weight_decay=0.05,
    schedule="linear",
    warmup=0.2,
    label_smoothing=0.1,
    flip=True,
    shift=2,
)
MATRIX_MUON_RECIPE = replace(
    GENERAL_RECIPE, optimizer="muon", muon_on="matrices", lr=3e-3, muon_lr=0.02, momentum=0.9, warmup=0.1, hold=0.3
)
FINE_TUNING_RECIPE = replace(GENERAL_RECIPE, batch_size=64, warmup=0.1)
GENERAL_TABULAR_RECIPE = Recipe(
    epochs=60,
    max_steps=10_000,
    batch_size=256,
    min_steps=16,
    optimizer="adamw",
    lr=2e-3,
    lr_width=1024,
    weight_decay=1.0,
    schedule="linear",
    keep="lowest-loss",
)
_TABULAR_MUON_RECIPE = replace(
    GENERAL_TABULAR_RECIPE, optimizer="muon", muon_on="thin", muon_lr=0.015, muon_decay=0.3, momentum=0.9
)
TABULAR_RECIPE = replace(_TABULAR_MUON_RECIPE, centering=True)
LOW_RANK_TABULAR_RECIPE = replace(_TABULAR_MUON_RECIPE, rank=96)

# `_MLP_RECIPE` trains on the leading `components` whitened components of an image, which are the most informative. The
# weights of the other components start at zero and are trained only in the last `detail_fraction` of the epochs.
# Whitening is linear, so it is merged into the first layer.
_MLP_RECIPE = Recipe(
    batch_size=750,
    min_steps=32,
    optimizer="muon",
    muon_on="thin",
    lr=4e-3,
    muon_lr=0.02,
    momentum=0.9,
    weight_decay=0.05,
    centering=True,
    schedule="linear",
    warmup=0.05,
    hold=0.3,
    label_smoothing=0.2,
    flip=True,
    shift=1,
    inputs="whiten",
    damping=0.5,
    frequencies=10,
    components=128,
    detail_fraction=0.1,
)
_SMALL_BATCH_MLP_RECIPE = replace(_MLP_RECIPE, batch_size=500, lr=3e-3, muon_lr=0.015, frequencies=12)
_LONG_MLP_RECIPE = replace(
    _SMALL_BATCH_MLP_RECIPE, epochs=200, shift=3, components=256, weight_decay=0.1, detail_fraction=0.05
)
# `_LOW_RANK_MLP_RECIPE` trains 10% of the parameters of `mlp`: the first-layer weights of the leading 160 components,
# and a rank-96 factorization of the second layer.
_LOW_RANK_MLP_RECIPE = replace(_SMALL_BATCH_MLP_RECIPE, components=160, detail_fraction=0.0, rank=96, centering=False)
MLP_RECIPES = MappingProxyType({"tuned": _MLP_RECIPE, "long": _LONG_MLP_RECIPE, "low-rank": _LOW_RANK_MLP_RECIPE})
"""The default recipes of an MLP on images, by name."""

CNN_RECIPE = Recipe(
    batch_size=250,
    min_steps=16,
    optimizer="muon",
    lr=0.008,
    muon_lr=0.08,
    momentum=0.7,
    weight_decay=0.01,
    schedule="linear",
    warmup=0.05,
    hold=0.45,
    label_smoothing=0.3,
    flip=True,
    shift=1,
    first_resolution=0.5,
)
"""The recipe from which the default of every convolutional network is derived."""

_FAMILY_DESCRIPTIONS = {
    ModelFamily.MLP: "MLPs",
    ModelFamily.CNN_WITH_BATCH_NORM: "convolutional networks with BatchNorm",
    ModelFamily.CNN_WITHOUT_BATCH_NORM: "convolutional networks without BatchNorm",
    ModelFamily.DEPTHWISE: "depthwise networks",
    ModelFamily.TOKEN_BASED: "transformers and mixers",
    ModelFamily.OTHER: "other networks",
}
# The AdamW learning rate for token-based and wide models, whose loss plateaus at `GENERAL_RECIPE.lr`.
_REDUCED_LR = 5e-4
_FINE_TUNING_LR = 2e-4
# The fine-tuning learning rate with BatchNorm. It exceeds `_FINE_TUNING_LR` because the weights that precede a
# BatchNorm are scale-invariant, so their larger norm after pretraining lowers the effective learning rate.
_BATCH_NORM_FINE_TUNING_LR = 1e-3
_UNNORMALIZED_LR, _UNNORMALIZED_MUON_LR = 5.6e-3, 0.055
_MAX_SHALLOW_DEPTH = 6  # Maximum layer count at which `_UNNORMALIZED_LR` and `_UNNORMALIZED_MUON_LR` apply unscaled.
_MLP_WIDTH = 1024  # The first-layer width that MLP_RECIPES are tuned for.
_MAX_MLP_LR_FACTOR = 8
_NARROW_MLP_OVERRIDES = {
    "batch_size": 500,
    "lr": 3e-3,
    "optimizer": "adamw",
    "rank": 0,
    "weight_decay": 0.1,
    "warmup": 0.15,
    "hold": 0.0,
    "shift": 2,
    "damping": 2.0,
}
_LONG_RECIPE_FACTOR = 5
_MIN_EPOCHS = 10  # The minimum epoch count to which `max_steps` can reduce a recipe.
_REFERENCE_IMAGE_SIZE = 32  # The image side, in pixels, for which a recipe's `shift` and `resize` are specified.
_UNKNOWN_ARCHITECTURE = ArchitectureInfo()


class RecipeSelection(NamedTuple):
    recipe: Recipe
    source: str  # A human-readable description of the recipe's origin, which is stored with each trial.


def choose_recipe(
    entry: ModelEntry, recipe_name: str, data: DataInfo, architecture: ArchitectureInfo = _UNKNOWN_ARCHITECTURE
) -> RecipeSelection:
    """Return the recipe `recipe_name` for `entry`, without the features that `data` does not support."""
    is_image_data = data.kind is DatasetType.IMAGES
    entry_recipes = entry.recipes if is_image_data or not _has_image_recipes(entry) else {}
    if architecture.is_trained:
        entry_recipes = {key: recipe for key, recipe in entry_recipes.items() if not _requires_random_init(recipe)}
    if recipe_name in entry_recipes:
        selection = RecipeSelection(entry_recipes[recipe_name], "its own")
    elif recipe_name == "plain":
        selection = RecipeSelection(PLAIN_RECIPE, "the plain one")
    elif recipe_name == "long" and "tuned" in entry_recipes:
        selection = RecipeSelection(_extend_schedule(entry_recipes["tuned"]), "its own")
    elif recipe_name == "low-rank" and "tuned" in entry_recipes:
        selection = RecipeSelection(entry_recipes["tuned"], "its own")
    elif not is_image_data:
        selection = RecipeSelection(
            _select_tabular_recipe(entry, recipe_name, architecture),
            f"{_describe_recipe_source(recipe_name)} for tables",
        )
    else:
        selection = _select_architecture_recipe(entry, recipe_name, architecture)
    recipe = _adapt_to_images(selection.recipe, entry, data) if is_image_data else selection.recipe
    return selection._replace(recipe=_adapt_to_metric(recipe, data))


def _describe_recipe_source(recipe_name: str) -> str:
    return "the low-rank one" if recipe_name == "low-rank" else "the default"


def list_reinitializing_fields(recipe: Recipe) -> list[str]:
    """Return the fields of `recipe` that overwrite a model's initial weights."""
    overwrites_by_field = {
        "inputs": recipe.inputs == "whiten",
        "rank": recipe.rank,
        "init": recipe.init not in ("model", "torch"),
    }
    return [name for name, applies in overwrites_by_field.items() if applies]


def _requires_random_init(recipe: Recipe) -> bool:
    rescales_filters = recipe.optimizer == "muon" and recipe.muon_on == "filters"
    return rescales_filters or bool(list_reinitializing_fields(recipe))


def adapt_recipe_to_architecture(recipe: Recipe, architecture: ArchitectureInfo) -> Recipe:
    """Return another model's `recipe` without the features that `architecture` does not support."""
    if architecture.is_trained:
        recipe = recipe.apply_overrides(
            {name: getattr(PLAIN_RECIPE, name) for name in list_reinitializing_fields(recipe)}
        )
    if recipe.inputs == "whiten" and not architecture.whitened_units:
        recipe = replace(recipe, inputs="standardise")
    return recipe if architecture.can_shrink else replace(recipe, first_resolution=1.0)


def _select_architecture_recipe(entry: ModelEntry, recipe_name: str, architecture: ArchitectureInfo) -> RecipeSelection:
    family = architecture.family
    if architecture.is_trained:
        lr = _BATCH_NORM_FINE_TUNING_LR if architecture.has_batch_norm else _FINE_TUNING_LR
        selection = RecipeSelection(replace(FINE_TUNING_RECIPE, lr=entry.lr or lr), "the default for fine-tuning")
    elif recipe_name == "general" or entry.lr:
        lr = _REDUCED_LR if family is ModelFamily.TOKEN_BASED else GENERAL_RECIPE.lr
        selection = RecipeSelection(replace(GENERAL_RECIPE, lr=entry.lr or lr), "the general one")
    elif family is ModelFamily.MLP and architecture.whitened_units:
        return RecipeSelection(
            _select_mlp_recipe(recipe_name, architecture.whitened_units),
            f"{_describe_recipe_source(recipe_name)} for {_FAMILY_DESCRIPTIONS[family]}",
        )
    else:
        selection = RecipeSelection(
            adapt_recipe_to_architecture(_select_family_recipe(architecture), architecture),
            f"the default for {_FAMILY_DESCRIPTIONS[family]}",
        )
    return selection._replace(recipe=_extend_schedule(selection.recipe)) if recipe_name == "long" else selection


def _select_mlp_recipe(recipe_name: str, width: int) -> Recipe:
    """Return the MLP recipe `recipe_name`, adapted to a first layer of `width` units.

    A narrower model has better validation scores with AdamW at a higher learning rate, larger translations and more
    strongly damped whitening.
    """
    recipe = MLP_RECIPES[recipe_name]
    if width >= _MLP_WIDTH:
        return recipe
    recipe = recipe.apply_overrides(_NARROW_MLP_OVERRIDES)
    return replace(recipe, lr=recipe.lr * min(_MLP_WIDTH / width, _MAX_MLP_LR_FACTOR))


def _select_family_recipe(architecture: ArchitectureInfo) -> Recipe:
    if architecture.is_wide:
        return replace(GENERAL_RECIPE, lr=_REDUCED_LR)
    cnn_recipe = replace(CNN_RECIPE, init="identity", min_steps=GENERAL_RECIPE.min_steps)
    if architecture.family is ModelFamily.CNN_WITHOUT_BATCH_NORM:
        # Without normalization, the changes of scale from each layer's update compound with depth.
        scale = _MAX_SHALLOW_DEPTH / max(architecture.depth, _MAX_SHALLOW_DEPTH)
        return replace(cnn_recipe, lr=_UNNORMALIZED_LR * scale, muon_lr=_UNNORMALIZED_MUON_LR * math.sqrt(scale))
    if architecture.family is ModelFamily.DEPTHWISE and architecture.has_batch_norm:
        # The wide classifier head of a depthwise network needs a lower `lr` than `CNN_RECIPE.lr`.
        return replace(cnn_recipe, lr=MATRIX_MUON_RECIPE.lr)
    return cnn_recipe if architecture.family is ModelFamily.CNN_WITH_BATCH_NORM else MATRIX_MUON_RECIPE


def _select_tabular_recipe(entry: ModelEntry, recipe_name: str, architecture: ArchitectureInfo) -> Recipe:
    recipe = LOW_RANK_TABULAR_RECIPE if recipe_name == "low-rank" else TABULAR_RECIPE
    if recipe_name == "general" or entry.lr or architecture.is_trained:
        recipe = replace(GENERAL_TABULAR_RECIPE, lr=entry.lr or GENERAL_TABULAR_RECIPE.lr)
    return _extend_schedule(recipe) if recipe_name == "long" else recipe


def _extend_schedule(recipe: Recipe) -> Recipe:
    return replace(recipe, epochs=recipe.epochs * _LONG_RECIPE_FACTOR, max_steps=recipe.max_steps * _LONG_RECIPE_FACTOR)


def _adapt_to_metric(recipe: Recipe, data: DataInfo) -> Recipe:
    if data.chosen_metric and recipe.keep == "lowest-loss":  # Select the best epoch by the user's metric.
        recipe = replace(recipe, keep="best")
    return recipe


def apply_step_limit(recipe: Recipe, data: DataInfo) -> Recipe:
    """Return `recipe` with its epoch count capped by `max_steps`, so that a larger dataset gets fewer epochs."""
    if not recipe.max_steps:
        return recipe
    max_epochs = recipe.max_steps * recipe.batch_size // data.counts.get("train", 1)
    return replace(recipe, epochs=min(recipe.epochs, max(max_epochs, _MIN_EPOCHS)))


def _has_image_recipes(entry: ModelEntry) -> bool:
    """Return whether any recipe of `entry` uses an image-only feature, in which case all are treated as image-only."""
    return any(map(_needs_images, entry.recipes.values()))


def _needs_images(recipe: Recipe) -> bool:
    uses_augmentation = recipe.flip or recipe.shift or recipe.cutout or recipe.warp or recipe.jitter
    return bool(uses_augmentation or recipe.resize or recipe.inputs == "whiten" or recipe.first_resolution < 1)


def _adapt_to_images(recipe: Recipe, entry: ModelEntry, data: DataInfo) -> Recipe:
    scale = min(data.input_shape[1:]) / _REFERENCE_IMAGE_SIZE
    resize = round(recipe.resize * min(scale, 2))
    if not resize and entry.pretrained_inputs:
        resize = entry.pretrained_inputs.size
    shift = round(recipe.shift * scale - 0.01)  # Subtracting 0.01 rounds a fractional part of 0.5 down.
    return replace(recipe, flip=recipe.flip and data.mirror, shift=shift, resize=resize)
