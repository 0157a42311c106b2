"""The immutable plan of a run or a study, and the builder that assembles it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Self

import torch

from bench.config.modes import FP32, MODES, Mode
from bench.config.options import Options
from bench.config.recipe import RECIPE_FIELDS, Recipe
from bench.config.specs import (
    DEFAULT_TIMING_BATCH_SIZE,
    BenchmarkSpec,
    ModelInstanceSpec,
    ModelSpec,
    Overrides,
    Phase,
    TrialSpec,
)
from bench.data.dataset import Dataset
from bench.device import count_usable_cores, get_default_modes, resolve_device
from bench.errors import BadInputError
from bench.modeling.summary import InvalidModelError, collect_model_stats
from bench.recipes.resolution import RecipeOptions, TrialFactory, count_trained_params
from bench.storage.data_info import DataInfo
from bench.storage.records import ModelStats
from bench.timing.engine import WorkerConfig
from bench.training.trial import get_estimator
from bench.workers.model_worker import ModelWorker
from bench.workers.worker import WorkerError

MAX_BENCHMARKS = 2_000
# The recipe fields that do not affect a timed step, which runs the full model in the benchmark's mode and batch size.
_TIMING_INDEPENDENT_FIELDS = {
    *("epochs", "batch_size", "min_steps", "max_steps", "lr", "lr_width", "muon_lr", "schedule", "warmup", "hold"),
    *("inputs", "damping", "frequencies", "components", "first_resolution", "init", "keep", "mode", "rank"),
    *("detail_fraction", "centering"),
}


class ModelStatsWorker(ModelWorker):
    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        # The IDs of the model instances that cannot be imported or built, or are incompatible with the data.
        self.invalid_model_ids: set[str] = set()
        self._stats_cache: dict[str, ModelStats] = {}

    def get_model_stats(self, model_instance: ModelInstanceSpec) -> ModelStats:
        if model_instance.id not in self._stats_cache:
            self._stats_cache[model_instance.id] = self._measure_model_stats(model_instance)
        return self._stats_cache[model_instance.id]

    def _measure_model_stats(self, model_instance: ModelInstanceSpec) -> ModelStats:
        try:
            return self.call(collect_model_stats, model_instance, model_instance.model)
        except WorkerError as error:
            if isinstance(error, InvalidModelError):
                self.invalid_model_ids.add(model_instance.id)
            return ModelStats(model_instance.id, model_instance.model.name, error.status)


@dataclass(frozen=True)
class ModelVariant:
    """A model at one point of the sweep grid."""

    spec: ModelSpec
    overrides: Overrides = field(default_factory=dict)  # All --set values that apply to the model.
    swept_values: Overrides = field(default_factory=dict)  # The overrides that have several values.


@dataclass(frozen=True)
class RunSettings:
    """The options of a command, with the device and the thread count that they resolve to."""

    options: Options
    device: torch.device
    threads: int

    @classmethod
    def from_options(cls, options: Options) -> Self:
        return cls(options, resolve_device(options.device), options.threads or count_usable_cores())

    @property
    def worker_config(self) -> WorkerConfig:
        return WorkerConfig(self.device, self.threads, self.options.timeout)

    @property
    def uses_saturating_batch(self) -> bool:
        """Whether each benchmark is repeated at a batch size that saturates the GPU.

        A small batch measures only kernel launch overhead.
        """
        return self.device.type != "cpu" and not self.options.batch_sizes

    @property
    def modes(self) -> list[Mode]:
        if self.options.modes:
            return [MODES[name] for name in self.options.modes]
        return get_default_modes(self.device)

    def build_benchmarks(self, factory: TrialFactory, trial: TrialSpec, modes: Sequence[Mode]) -> list[BenchmarkSpec]:
        """Return a benchmark of the model of `trial` for each phase, batch size and element of `modes`."""
        instance, task = factory.get_model_instance(trial), factory.info.task
        phases = map(Phase, self.options.phases)
        batch_sizes = self.options.batch_sizes or [DEFAULT_TIMING_BATCH_SIZE]
        return [
            BenchmarkSpec(instance, task, trial.recipe, phase, mode, batch_size, _select_timing_overrides(trial, phase))
            for phase, batch_size, mode in itertools.product(phases, batch_sizes, modes)
        ]


@dataclass(frozen=True)
class RunData:
    """The data that the models of a run are trained or measured on."""

    info: DataInfo
    dataset: Dataset | None = None  # None if only the input shape is needed, or if the dataset is unavailable.
    example_inputs: bytes | None = None
    problems: tuple[str, ...] = ()  # Reasons why the dataset is unavailable.


@dataclass(frozen=True)
class VariantPlan(RunSettings):
    """The data and the model variants of a command, before any model is built.

    The gates use this instead of a `RunPlan`, because each commit has its own version of a model and its recipe.
    """

    data: RunData
    variants: tuple[ModelVariant, ...] = ()
    source_recipe: Recipe | None = None  # Recipe of the model that --recipe specifies.

    @property
    def trial_factory(self) -> TrialFactory:
        return _create_trial_factory(self.options, self.data, self.source_recipe)


@dataclass(frozen=True)
class RunPlan(RunSettings):
    """All the work of a run or a study. `PlanBuilder` creates it."""

    command: str
    identity: Mapping[str, object]  # The option values that a stored run must match to be resumed.
    data: Mapping[str, RunData]  # The data, keyed by dataset name.
    model_instances: Mapping[str, ModelInstanceSpec]  # The model instances, keyed by ID.
    model_stats: Mapping[str, ModelStats]  # The model stats, keyed by model instance ID.
    trials: tuple[TrialSpec, ...]
    benchmarks: tuple[BenchmarkSpec, ...]
    profile_benchmarks: tuple[BenchmarkSpec, ...]  # Benchmarks that are timed per layer.

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The datasets that are available, by name."""
        return {name: data.dataset for name, data in self.data.items() if data.dataset}

    def find_model_stats(self, trial: TrialSpec) -> ModelStats | None:
        """Return the stats of the model of `trial`, or None if that model is not a neural network."""
        if not get_estimator(trial.model.name).is_network:
            return None
        factory = _create_trial_factory(self.options, self.data[trial.dataset])
        return self.model_stats[factory.get_model_instance(trial).id]


class PlanBuilder:
    def __init__(self, settings: RunSettings, command: str, identity: Mapping[str, object]) -> None:
        self.settings = settings
        self._command = command
        self._identity = {**identity, "device": settings.device.type}
        self._data: dict[str, RunData] = {}
        self._model_instances: dict[str, ModelInstanceSpec] = {}
        # The recipe that determines the trained parameter count, keyed by model instance ID.
        self._recipes: dict[str, Recipe] = {}
        self._model_stats: dict[str, ModelStats] = {}
        self._trials: list[TrialSpec] = []
        self._benchmarks: dict[str, BenchmarkSpec] = {}
        self._profile_benchmarks: dict[str, BenchmarkSpec] = {}

    def add_data(self, data: RunData) -> None:
        self._data[data.info.name] = data

    def add_dataset(self, dataset: Dataset, name: str | None = None) -> DataInfo:
        info = replace(dataset.info, name=name or dataset.info.name)
        self.add_data(RunData(info, dataset))
        return info

    def get_model_instance(self, trial: TrialSpec) -> ModelInstanceSpec:
        return self._get_trial_factory(trial).get_model_instance(trial)

    def add_model_instance(
        self, instance: ModelInstanceSpec, recipe: Recipe | None = None, model_stats: ModelStats | None = None
    ) -> None:
        """Add `instance` to the models that are summarized. `build` measures it unless `model_stats` is passed."""
        self._model_instances.setdefault(instance.id, instance)
        if recipe:
            self._recipes.setdefault(instance.id, recipe)
        if model_stats:
            self._model_stats.setdefault(instance.id, model_stats)

    def add_trials(self, trial: TrialSpec) -> None:
        """Add a copy of `trial` for each seed and fold."""
        if get_estimator(trial.model.name).is_network:
            self.add_model_instance(self.get_model_instance(trial), trial.recipe)
        fold_count = self._data[trial.dataset].info.folds
        folds: Sequence[int | None] = range(fold_count) if fold_count else [None]
        self._trials += [replace(trial, seed=seed, fold=fold) for seed in self.settings.options.seeds for fold in folds]

    def add_benchmarks(self, trial: TrialSpec, modes: Sequence[Mode]) -> None:
        self._add_unique_benchmarks(self._benchmarks, trial, modes)

    def add_profile_benchmarks(self, trial: TrialSpec) -> None:
        modes = [mode.eager for mode in self.settings.modes] if self.settings.options.modes else [FP32]
        self._add_unique_benchmarks(self._profile_benchmarks, trial, modes)

    def build(self) -> RunPlan:
        """Measure the stats of the model instances that have none yet, and return the plan."""
        model_stats = {}
        with ModelStatsWorker(self.settings.options.timeout) as stats_worker:
            for model_id, instance in self._model_instances.items():
                stats = self._model_stats.get(model_id) or stats_worker.get_model_stats(instance)
                self._model_stats[model_id] = stats
                trained_params = count_trained_params(stats, self._recipes.get(model_id, Recipe()))
                model_stats[model_id] = replace(stats, trained_params=trained_params)
        return RunPlan(
            self.settings.options,
            self.settings.device,
            self.settings.threads,
            command=self._command,
            identity=MappingProxyType(self._identity),
            data=MappingProxyType(dict(self._data)),
            model_instances=MappingProxyType(dict(self._model_instances)),
            model_stats=MappingProxyType(model_stats),
            trials=tuple(self._trials),
            benchmarks=tuple(self._benchmarks.values()),
            profile_benchmarks=tuple(self._profile_benchmarks.values()),
        )

    def _get_trial_factory(self, trial: TrialSpec) -> TrialFactory:
        return _create_trial_factory(self.settings.options, self._data[trial.dataset])

    def _add_unique_benchmarks(
        self, benchmarks: dict[str, BenchmarkSpec], trial: TrialSpec, modes: Sequence[Mode]
    ) -> None:
        self.add_model_instance(self.get_model_instance(trial), trial.recipe)
        for benchmark in self.settings.build_benchmarks(self._get_trial_factory(trial), trial, modes):
            benchmarks.setdefault(benchmark.name, benchmark)
        if len(benchmarks) > MAX_BENCHMARKS:
            raise BadInputError(
                f"--models, --set, --phases, --modes and --batch-sizes yield at least {len(benchmarks):,} benchmarks, "
                f"which exceeds the limit of {MAX_BENCHMARKS:,}. Sweep with --measure accuracy."
            )


def _create_trial_factory(options: Options, data: RunData, source_recipe: Recipe | None = None) -> TrialFactory:
    return TrialFactory(data.info, RecipeOptions(options.recipe, options.epochs, source_recipe), data.example_inputs)


def _select_timing_overrides(trial: TrialSpec, phase: Phase) -> Overrides:
    """Return the swept recipe fields of `trial` that can affect the step time in `phase`."""
    fields = RECIPE_FIELDS.keys() - _TIMING_INDEPENDENT_FIELDS if phase is Phase.TRAIN else {"resize"}
    return {name: value for name, value in trial.setting.items() if name in fields}
