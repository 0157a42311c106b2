"""Small serializable values that describe work: model, trial and benchmark specs, split rules, and their digests."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from bench.config.modes import Mode
from bench.config.recipe import Recipe
from bench.errors import BadInputError
from bench.tasks import Task

DEFAULT_TIMING_BATCH_SIZE = 128  # The batch size that is timed if --batch-sizes is not specified.
GRADIENT_BOOSTING_NAME = "gradient-boosting"
_MAX_NAME_LENGTH = 120  # A longer trial name is truncated to this many characters and gets a digest suffix.
# The prefixes that, in --set, distinguish a recipe field from a model argument with the same name.
RECIPE_PREFIX, MODEL_PREFIX = "recipe.", "model."

OverrideValue = bool | int | float | str | tuple[object, ...] | None  # A single value of --set.
Overrides = dict[str, OverrideValue]


def compute_digest(*values: object) -> str:
    """Return a 16-character hexadecimal hash of `values`.

    Stored runs are identified by these digests, so the result for a JSON value must never change.
    """
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


class SplitStrategy(StrEnum):
    RANDOM = "random"
    TIME = "time"
    GROUP = "group"


@dataclass(frozen=True)
class SplitRule:
    kind: SplitStrategy = SplitStrategy.RANDOM
    column: str = ""
    reason: str = ""  # Why the rule was inferred; empty if the user specified it.

    @classmethod
    def parse(cls, text: str) -> "SplitRule":
        strategy, _, column = (part.strip() for part in text.partition(":"))
        strategy = strategy.lower()
        if strategy not in SplitStrategy or bool(column) == (strategy == SplitStrategy.RANDOM):
            raise BadInputError(f"--split must be random, time:COLUMN or group:COLUMN, got {text}.")
        return cls(SplitStrategy(strategy), column)

    @property
    def is_random(self) -> bool:
        return self.kind is SplitStrategy.RANDOM

    def __str__(self) -> str:
        return str(self.kind) if self.is_random else f"{self.kind}:{self.column}"


class Phase(StrEnum):
    TRAIN = "train"
    INFERENCE = "inference"


class Stage(StrEnum):
    """The stages of a training step."""

    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimiser"


@dataclass(frozen=True)
class Checkout:
    """A copy of a repository's files at one commit."""

    name: str  # The name of the commit, as specified by the user or reported by git.
    root: str  # The root directory of the working tree.
    directory: str  # The directory that contains the copy.


@dataclass(frozen=True)
class PretrainedInputConfig:
    """The input normalization and image size that pretrained weights require."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int = 0  # The image side length in pixels; 0 disables resizing.


@dataclass(frozen=True)
class WeightsFile:
    path: str
    sha256: str
    is_checkpoint: bool  # The file is a checkpoint written by a run.


@dataclass(frozen=True)
class ModelSpec:
    """A reference to a model's builder, and the arguments to call it with."""

    name: str
    reference: str  # A registry name, timm:NAME, torchvision:NAME, FILE:NAME, MODULE:NAME or python:NAME.
    arguments: Overrides = field(default_factory=dict)
    pretrained: bool = False
    # A serialized Python callable to send to a worker. It is never stored.
    factory: bytes | None = field(default=None, repr=False)
    # The checkout, if any, from which the worker that builds the model imports the project until the worker exits.
    checkout: Checkout | None = None
    weights: WeightsFile | None = None
    # The input normalization, read from the `weights` file or from --mean and --std.
    normalization: PretrainedInputConfig | None = None


@dataclass(frozen=True)
class ModelInstanceSpec:
    """A model together with the input shape and the number of outputs of one dataset."""

    model: ModelSpec
    input_shape: tuple[int, ...]
    num_outputs: int
    allows_any_outputs: bool = False  # There is no dataset, so the output shape is unconstrained.
    # Serialized example inputs to send to a worker. They are never stored.
    examples: bytes | None = field(default=None, repr=False)
    numeric_input_indices: tuple[int, ...] | None = None  # For a table, the indices of the numeric input features.

    @property
    def id(self) -> str:
        model = self.model
        weights = [model.weights.sha256] if model.weights else []
        return compute_digest(
            model.name, model.arguments, model.pretrained, self.input_shape, self.num_outputs, *weights
        )


@dataclass(frozen=True)
class TrialSpec:
    """The specification of one training run, which produces one record."""

    model: ModelSpec
    dataset: str
    recipe: Recipe  # If the model is not a neural network, only the `inputs` field applies.
    seed: int = 0
    fold: int | None = None
    # The overrides that distinguish this trial within a sweep or a study.
    setting: Overrides = field(default_factory=dict)
    probe_layers: bool = False
    recipe_source: str = ""  # A human-readable description of the recipe's origin.
    # The recipe fields that the user set. They are not changed when the recipe is adapted to the data.
    user_fields: tuple[str, ...] = ()
    # Whether this is a --tune trial, which is scored only on the validation split and writes no files.
    is_search: bool = False
    file_stem: str = ""  # If not empty, the text that replaces the model name in `name`.

    @property
    def name(self) -> str:
        """The file name stem of the trial's output files."""
        parts = [self.file_stem or self.model.name, f"seed{self.seed}"]
        if self.fold is not None:
            parts.append(f"fold{self.fold}")
        parts += [f"{name}={value}" for name, value in self.setting.items()]
        full_name = "-".join(parts)
        sanitized_name = to_file_name(full_name)
        keeps_every_value = all(str(value) in sanitized_name for value in self.setting.values())
        if keeps_every_value and len(sanitized_name) <= _MAX_NAME_LENGTH:
            return sanitized_name
        return f"{sanitized_name[:_MAX_NAME_LENGTH]}-{compute_digest(full_name)[:6]}"


@dataclass(frozen=True)
class BenchmarkSpec:
    """The specification of one timing benchmark: a model, a phase, a mode and a batch size."""

    model_instance: ModelInstanceSpec
    task: Task
    recipe: Recipe
    phase: Phase
    mode: Mode
    batch_size: int
    setting: Overrides = field(default_factory=dict)  # The swept recipe fields that affect the timed step.

    @property
    def name(self) -> str:
        name = f"{self.model_instance.id}-{self.phase}-{self.mode.name}-{self.batch_size}"
        return f"{name}-{compute_digest(self.setting)}" if self.setting else name

    @property
    def group_key(self) -> tuple[object, ...]:
        """A key shared by the benchmarks that differ only in their mode."""
        return self.model_instance.id, self.phase, self.batch_size, compute_digest(self.setting)

    @property
    def label(self) -> str:
        return f"{self.model_instance.model.name} {self.phase} {self.mode.name}"


def to_file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]", "_", text)


def is_image_shape(shape: Sequence[int]) -> bool:
    """Return whether a sample of `shape` is an image, whose dimensions are channels, height and width."""
    return len(shape) == 3


def get_model_input_shape(stored_shape: Sequence[int], recipe: Recipe) -> tuple[int, ...]:
    """Return the shape of a sample of `stored_shape` after the resizing in `recipe`."""
    if is_image_shape(stored_shape) and recipe.resize:
        return (stored_shape[0], recipe.resize, recipe.resize)
    return tuple(stored_shape)
