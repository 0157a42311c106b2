"""The definition of a study, the construction of its plan and synthetic datasets, and its execution."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bench.analysis.labels import GROUP_LABEL_KEY
from bench.analysis.scores import TrialGroup, group_trials
from bench.config.options import OPTIONS, Options
from bench.config.parsing import parse_options
from bench.config.specs import TrialSpec, compute_digest
from bench.data.cache import ensure_cache_entry
from bench.data.dataset import INPUTS_FILENAME, Dataset, hash_samples, iter_chunks, write_dataset_metadata, write_pixels
from bench.data.loading import load_dataset
from bench.data.splits import encode_split_names
from bench.errors import BadInputError
from bench.progress import ProgressReporter
from bench.recipes.resolution import RecipeOptions, TrialFactory
from bench.registry.lookup import load_model_entry, resolve_model_spec
from bench.runner.execution import execute_plan
from bench.runner.plan import PlanBuilder, RunSettings
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.figures import Chart, Table
from bench.storage.records import ArchitectureInfo, ModelFamily, Results, StudyRecord
from bench.tasks import REGRESSION


class StudyBuilder:
    """Adds the datasets and trials of a study to a run plan."""

    def __init__(self, plan_builder: PlanBuilder, progress: ProgressReporter) -> None:
        self.plan_builder = plan_builder
        self.options = plan_builder.settings.options
        self.progress = progress

    @cached_property
    def image_dataset(self) -> Dataset:
        """The dataset specified by --dataset."""
        dataset = load_dataset(self.options, self.progress.log)
        self.plan_builder.add_dataset(dataset)
        return dataset

    def add_dataset(self, name: str | None = None, **options: Any) -> DataInfo:
        return self.plan_builder.add_dataset(load_dataset(replace(self.options, **options), self.progress.log), name)

    def make_trial(
        self, model: str, label: str, data: DataInfo | None = None, /, recipe: str = "tuned", **overrides: Any
    ) -> TrialSpec:
        """Create a trial. `overrides` sets recipe fields and model arguments; --epochs applies to the recipe only."""
        spec = resolve_model_spec(model)
        trial_factory = TrialFactory(data or self.image_dataset.info, RecipeOptions(recipe, self.options.epochs))
        entry = load_model_entry(spec)
        # Every study model declares its own recipes, so an approximate family is sufficient.
        architecture = ArchitectureInfo(ModelFamily.CNN_WITH_BATCH_NORM if entry.images_only else ModelFamily.MLP)
        trial = trial_factory.build_trial(spec, entry, architecture, overrides, {GROUP_LABEL_KEY: label})
        # Clear `user_fields`, so that `overrides` are scaled to the dataset like recipe values.
        return replace(trial, user_fields=())

    def add_trial(self, model: str, label: str, data: DataInfo | None = None, /, **overrides: Any) -> TrialSpec:
        trial = self.make_trial(model, label, data, **overrides)
        self.plan_builder.add_trials(trial)
        return trial


def run_study(study: Study, options: Options, run_directory: Path, progress: ProgressReporter) -> Results:
    if Path(options.dataset).suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise BadInputError(
            f"Studies require an image --dataset; got the table {options.dataset}. Use `run` for tables."
        )
    identity: dict[str, object] = {"study": study.name, "dataset": options.dataset, "epochs": options.epochs}
    settings = RunSettings.from_options(replace(options, measure=study.measure or options.measure))
    builder = StudyBuilder(PlanBuilder(settings, options.format_command("study", study.name), identity), progress)
    study.add_trials(builder)
    results = execute_plan(builder.plan_builder.build(), run_directory, progress, study.summarize)
    if study.add_follow_up_trials:
        try:
            study.add_follow_up_trials(builder, StudyResults(results))
        except MissingResultError:
            return results
        results = execute_plan(builder.plan_builder.build(), run_directory, progress, study.summarize)
    return results


class MissingResultError(Exception):
    """Raised when a trial that the analysis requires has no score."""


class StudyResults:
    """Looks up the trial groups of a study by model and label."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.groups = group_trials(results)

    def find_group(self, model: str, label: str) -> TrialGroup | None:
        return next((group for group in self.groups if (group.model, get_group_label(group)) == (model, label)), None)

    def __call__(self, model: str, label: str) -> TrialGroup:
        group = self.find_group(model, label)
        if not (group and group.trials):
            raise MissingResultError(
                f"{model} ({label}) has no score: {group.status if group else 'it has not been trained'}"
            )
        return group


@dataclass
class Findings:
    sentences: list[str]  # The first sentence is the conclusion.
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


@dataclass(frozen=True)
class Study:
    name: str
    question: str
    claim: str
    setup: str  # A description of the experiment. It must be short, because the report summary shows it.
    add_trials: Callable[[StudyBuilder], None]
    analyze: Callable[[StudyResults], Findings]
    source: str = ""
    notes: tuple[str, ...] = ()  # Details of the experimental setup.
    dataset: str | None = None  # Default for --dataset; None if the study selects or generates its own data.
    epochs: int | None = None  # Default for --epochs; None uses the epoch count of each recipe.
    seeds: tuple[int, ...] = (0,)
    measure: tuple[str, ...] | None = None  # Replaces the default of --measure.
    # Adds trials that depend on the results of the initial trials.
    add_follow_up_trials: Callable[[StudyBuilder, StudyResults], None] | None = None

    def resolve_options(self, user_options: Mapping[str, Any]) -> Options:
        user_options = {name: value for name, value in user_options.items() if value is not None}
        for name in user_options:
            is_accepted = name in OPTIONS and OPTIONS[name].for_studies
            if not is_accepted or (name == "dataset" and not self.dataset):
                accepted_flags = [
                    f"--{option_name.replace('_', '-')}"
                    for option_name, option in OPTIONS.items()
                    if option.for_studies and (option_name != "dataset" or self.dataset)
                ]
                raise BadInputError(
                    f"The study {self.name} does not accept --{name.replace('_', '-')}; "
                    f"got {str(user_options[name])[:80]!r}. Remove it. Accepted options: {', '.join(accepted_flags)}."
                )
        if str(user_options.get("epochs")) == "0":
            raise BadInputError("--epochs must be at least 1, because a study trains its models; got 0.")
        defaults = {"dataset": self.dataset, "epochs": self.epochs, "seeds": self.seeds}
        return parse_options(**{**defaults, **user_options})

    def summarize(self, results: Results) -> StudyRecord:
        try:
            findings = self.analyze(StudyResults(results))
        except MissingResultError as error:
            findings = Findings([f"No conclusion, because {error}."])
        content = (findings.sentences, findings.charts, findings.tables)
        return StudyRecord(self.name, self.question, self.setup, *content, self.claim, self.source, list(self.notes))


def format_textbook_citation(section: str) -> str:
    return f'after Dive into Deep Learning (Zhang et al.), "{section}"'


def get_group_label(group: TrialGroup) -> str:
    return str(group.overrides[GROUP_LABEL_KEY])


def format_claim_verdict(is_supported: bool, is_refuted: bool) -> str:
    if is_supported:
        return "holds"
    return "fails" if is_refuted else "is inconclusive: the difference is within noise"


def create_vector_dataset(name: str, inputs: np.ndarray, targets: np.ndarray, splits: list[str]) -> Dataset:
    """Create a regression dataset whose `inputs` are not preprocessed. Each row is an independent sample."""
    inputs = inputs.astype(np.float32)
    targets = targets.astype(np.float64)
    keys = hash_samples(inputs)
    info = DataInfo(name, DatasetType.VECTORS, REGRESSION, [inputs.shape[1]], outputs=1, repeats_are_samples=True)

    def build(directory: Path) -> None:
        np.save(directory / INPUTS_FILENAME, inputs)
        write_dataset_metadata(directory, info, targets, keys, encode_split_names(splits))

    fingerprint = compute_digest(keys.tolist(), targets.tolist(), splits)
    return Dataset(ensure_cache_entry(name, fingerprint, None, build))


def create_permuted_dataset(source: Dataset) -> Dataset:
    """Create a dataset with the samples and split of `source`, with one fixed permutation applied to the pixels."""
    _, height, width, _ = source.inputs.shape
    permutation = np.random.RandomState(0).permutation(height * width)
    info = replace(source.info, name=f"{source.info.name}-permuted", mirror=False, notes=[])

    def build(directory: Path) -> None:
        permuted_chunks = (
            images.reshape(len(images), height * width, -1)[:, permutation] for images in iter_chunks(source.inputs)
        )
        write_pixels(directory / INPUTS_FILENAME, source.inputs.shape, permuted_chunks)
        write_dataset_metadata(directory, info, source.targets, source.keys, source.provided_splits, source.groups)

    return Dataset(ensure_cache_entry(info.name, source.directory.name, None, build), source.folds)
