"""Resolving the recipe that a trial runs.

Every hyperparameter follows from two functions. `resolve_recipe` runs at planning time, and its result identifies the
trial. `scale_recipe` runs in the worker, because it depends on the fold's sample count and on the built model. Its
result is what training uses, and what the trial's record stores.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import nn

from bench.config.modes import COMPILE, FP32, GRAPH, MODES, WINOGRAD, Mode
from bench.config.recipe import RECIPE_FIELDS, Recipe
from bench.config.specs import MODEL_PREFIX, ModelInstanceSpec, ModelSpec, Overrides, TrialSpec, get_model_input_shape
from bench.device import get_amp_dtype
from bench.errors import BadInputError
from bench.modeling.reparameterization import compute_parameter_reduction, count_leading_components
from bench.recipes.defaults import (
    MATRIX_MUON_RECIPE,
    RecipeSelection,
    adapt_recipe_to_architecture,
    apply_step_limit,
    choose_recipe,
    list_reinitializing_fields,
)
from bench.registry.entries import ModelEntry
from bench.storage.data_info import DataInfo
from bench.storage.records import ArchitectureInfo, ModelStats
from bench.tasks import UNLABELED

AUTO_SCALED_FIELDS = ("batch_size", "lr", "muon_lr", "weight_decay")
_MIN_TRAIN_BATCH_SIZE = 16
_MIN_FAN_IN = 8
# Total training FLOPs above which a GPU trial uses torch.compile, whose compile time of about 60 s is then amortized.
# CPU trials do not use the threshold, because compilation was not amortized in any CPU measurement.
_MIN_COMPILE_FLOPS = 3e16
_CAPTURE_STEPS = 200
# FLOPs per training step above which AMP is enabled. Below this threshold, the dtype casts cost more than AMP saves.
_MIN_AMP_STEP_FLOPS = 5e7


@dataclass(frozen=True)
class RecipeOptions:
    """The values of --recipe and --epochs, which apply to every model of a run."""

    name: str = "tuned"  # One of RECIPES, or the name of the model that provides `source_recipe`.
    epochs: int | None = None
    source_recipe: Recipe | None = None


class ResolvedRecipe(NamedTuple):
    recipe: Recipe
    source: str  # A human-readable description of the base recipe's origin.
    user_fields: tuple[str, ...]  # The fields that follow from --set, which `scale_recipe` does not change.


def resolve_recipe(
    entry: ModelEntry, architecture: ArchitectureInfo, data: DataInfo, options: RecipeOptions, overrides: Overrides
) -> ResolvedRecipe:
    """Return the recipe of the model `entry` on `data`, with the recipe fields among the --set `overrides` applied."""
    fields = {name: value for name, value in overrides.items() if name in RECIPE_FIELDS}
    if fields.get("resize"):
        architecture = replace(architecture, whitened_units=0)
    # 1. The base recipe is another model's, the entry's own, or the default of the architecture.
    base, source = _select_base_recipe(entry, architecture, data, options)
    # 2. If --set switches to Muon, a model without convolutions gets Muon's defaults for matrices.
    if fields.get("optimizer") == "muon" != base.optimizer and not architecture.family.is_convolutional:
        muon = MATRIX_MUON_RECIPE
        base = replace(base, muon_on="matrices", muon_lr=muon.muon_lr, momentum=muon.momentum)
    # 3. The epoch count is --epochs, or else the recipe's, capped by `max_steps`.
    if options.epochs or (options.epochs == 0 and architecture.is_trained):
        base = replace(base, epochs=options.epochs)
    else:
        base = replace(base, epochs=apply_step_limit(base.apply_overrides(fields), data).epochs)
    # 4. The --set values replace the recipe's. Setting `lr` alone scales `muon_lr` by the same factor.
    recipe = base.apply_overrides(fields)
    if recipe.optimizer == "muon" and "lr" in fields and "muon_lr" not in fields and base.lr:
        fields["muon_lr"] = base.muon_lr * recipe.lr / base.lr
    return ResolvedRecipe(base.apply_overrides(fields), source, tuple(fields))


def _select_base_recipe(
    entry: ModelEntry, architecture: ArchitectureInfo, data: DataInfo, options: RecipeOptions
) -> RecipeSelection:
    source_recipe = options.source_recipe
    if source_recipe is None:
        return choose_recipe(entry, options.name, data, architecture)
    resize = entry.pretrained_inputs.size if entry.pretrained_inputs else 0
    recipe = adapt_recipe_to_architecture(replace(source_recipe, resize=source_recipe.resize or resize), architecture)
    source = f"{options.name}'s" if recipe == source_recipe else f"what it can use of {options.name}'s"
    return RecipeSelection(recipe, source)


def scale_recipe(recipe: Recipe, user_fields: Collection[str], sample_count: int, model: nn.Module) -> Recipe:
    """Return `recipe` scaled to `sample_count` training samples and to `model`, except for the `user_fields`."""
    return scale_recipe_to_width(scale_recipe_to_dataset(recipe, sample_count, user_fields), model, user_fields)


@dataclass(frozen=True)
class TrialFactory:
    """Builds trials from the dataset and options that are common to all models of a run."""

    info: DataInfo
    recipe_options: RecipeOptions
    example_inputs: bytes | None = None

    def build_model_instance(self, spec: ModelSpec, entry: ModelEntry, overrides: Overrides) -> ModelInstanceSpec:
        """Return the model instance spec before the architecture is known.

        This is valid because no recipe that is derived from the architecture resizes the images.
        """
        return self.get_model_instance(self.build_trial(spec, entry, ArchitectureInfo(), overrides, {}))

    def get_model_instance(self, trial: TrialSpec) -> ModelInstanceSpec:
        info = self.info
        shape = get_model_input_shape(info.input_shape, trial.recipe)
        return ModelInstanceSpec(
            trial.model, shape, info.outputs, info.task == UNLABELED, self.example_inputs, info.number_inputs
        )

    def build_trial(
        self,
        spec: ModelSpec,
        entry: ModelEntry,
        architecture: ArchitectureInfo,
        overrides: Overrides,
        swept_values: Overrides,
    ) -> TrialSpec:
        """Return the trial of `spec`, with `overrides` applied to the recipe fields and the builder arguments."""
        recipe, source, user_fields = resolve_recipe(entry, architecture, self.info, self.recipe_options, overrides)
        conflicts = [name for name in list_reinitializing_fields(recipe) if name in user_fields]
        if architecture.is_trained and conflicts:
            raise BadInputError(
                f"--set {conflicts[0]}={overrides[conflicts[0]]} would replace the trained weights of {spec.name}. "
                "Remove it from --set."
            )
        arguments = {
            name.removeprefix(MODEL_PREFIX): value for name, value in overrides.items() if name not in RECIPE_FIELDS
        }
        model = replace(spec, arguments=arguments)
        return TrialSpec(
            model, self.info.name, recipe, setting=swept_values, recipe_source=source, user_fields=user_fields
        )


def count_trained_params(model_stats: ModelStats, recipe: Recipe) -> int | None:
    """Return the number of parameters that `recipe` trains, or None if it is unknown.

    A low-rank recipe omits the first-layer weights of the image detail components and factorizes the hidden layers.
    """
    if model_stats.trained_params is None:
        return None
    if not recipe.epochs:
        return 0
    param_count = model_stats.trained_params - sum(
        compute_parameter_reduction(*shape, recipe.rank) for shape in model_stats.structure.hidden_shapes
    )
    return param_count if recipe.detail_fraction else param_count - count_detail_weights(model_stats, recipe)


def count_detail_weights(model_stats: ModelStats, recipe: Recipe) -> int:
    """Return the number of first-layer weights outside the leading components of a whitened image."""
    if recipe.inputs != "whiten" or not model_stats.structure.whitened_units:
        return 0
    return (
        math.prod(model_stats.input_shape) - count_leading_components(model_stats.input_shape, recipe)
    ) * model_stats.structure.whitened_units


def scale_recipe_to_dataset(recipe: Recipe, sample_count: int, overridden_fields: Collection[str] = ()) -> Recipe:
    """Reduce the batch size and learning rates, so that a small dataset still has enough steps per epoch."""
    if "batch_size" in overridden_fields:
        return recipe
    max_batch_size = max(sample_count // recipe.min_steps, _MIN_TRAIN_BATCH_SIZE) if recipe.min_steps else sample_count
    batch_size = max(min(recipe.batch_size, max_batch_size, sample_count), 2)
    lr_scale = math.sqrt(batch_size / recipe.batch_size) if recipe.min_steps else 1
    # With muon_on="thin", `muon_lr` is already low, and reducing it underfits.
    muon_scale = 1 if recipe.muon_on == "thin" else lr_scale
    return _replace_unless_overridden(
        recipe, overridden_fields, batch_size=batch_size, lr=recipe.lr * lr_scale, muon_lr=recipe.muon_lr * muon_scale
    )


def scale_recipe_to_width(recipe: Recipe, model: nn.Module, overridden_fields: Collection[str] = ()) -> Recipe:
    """Scale `lr` by `recipe.lr_width` / (largest fan-in of `model`), and `weight_decay` by the reciprocal.

    Adam updates all weights by a similar magnitude, so a unit with a small fan-in needs a higher learning rate.
    """
    fan_ins = [weight[0].numel() for weight in model.parameters() if weight.ndim > 1]
    lr_scale = recipe.lr_width / max(*fan_ins, _MIN_FAN_IN) if recipe.lr_width and fan_ins else 1
    return _replace_unless_overridden(
        recipe, overridden_fields, lr=recipe.lr * lr_scale, weight_decay=recipe.weight_decay / lr_scale
    )


def _replace_unless_overridden(recipe: Recipe, overridden_fields: Collection[str], **values: float) -> Recipe:
    return recipe.apply_overrides({name: value for name, value in values.items() if name not in overridden_fields})


def select_training_mode(
    recipe: Recipe, device: torch.device, total_steps: int, flops_per_sample: int, allow_winograd: bool = False
) -> Mode:
    """Select the execution mode from the capabilities of `device` and the trial's FLOPs.

    The rule is deterministic, because a selection based on timing would make scores irreproducible.
    """
    if recipe.mode != "auto":
        return MODES[recipe.mode]
    step_flops = flops_per_sample * recipe.batch_size
    mode = FP32
    if device.type == "cuda":
        if step_flops * total_steps > _MIN_COMPILE_FLOPS and find_spec("triton"):
            mode = COMPILE
        elif total_steps >= _CAPTURE_STEPS:
            mode = GRAPH
    if get_amp_dtype(device) and step_flops > _MIN_AMP_STEP_FLOPS:
        return mode.with_amp
    return WINOGRAD if device.type == "cpu" and allow_winograd else mode
