"""Build a run plan from the options. All input is validated here, before any long-running work."""

import math
from collections import Counter
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from torch import nn

from bench.config.modes import MODES
from bench.config.options import DEFAULT_IMAGE_MODELS, DEFAULT_TABLE_MODELS, RECIPES, Options
from bench.config.recipe import Recipe
from bench.config.specs import RECIPE_PREFIX, ModelInstanceSpec, ModelSpec
from bench.data.loading import LogFunction, load_dataset
from bench.errors import BadInputError, ModelError, format_truncated_list, make_unknown_name_error
from bench.modeling.pretrained import assign_weights, validate_evaluation_only_trials
from bench.recipes.resolution import RecipeOptions, TrialFactory
from bench.registry.entries import ModelEntry
from bench.registry.lookup import (
    get_dataset_registry,
    get_model_registry,
    is_user_model,
    load_model_entry,
    resolve_model_spec,
)
from bench.runner.datasets import hold_out_unseen_samples, load_run_data
from bench.runner.plan import ModelStatsWorker, ModelVariant, PlanBuilder, RunData, RunPlan, RunSettings, VariantPlan
from bench.runner.sweeps import (
    Sweep,
    assign_sweeps,
    build_estimator_trials,
    expand_grid,
    get_requested_estimators,
    is_named_estimator,
)
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ModelStats
from bench.storage.status import OK
from bench.training.trial import NAMED_ESTIMATORS

MAX_TRIALS = 10_000


def plan_run(options: Options, log: LogFunction) -> RunPlan:
    options = replace(options, models=options.models or _get_default_models(options, log))
    if all(map(is_named_estimator, options.models or ())) and "accuracy" not in options.measure:
        raise BadInputError(
            f"--measure {','.join(options.measure)} is supported only for neural networks; got --models "
            f"{','.join(get_requested_estimators(options))}. Add a neural network, or pass --measure accuracy."
        )
    plan, entries, sweeps = _build_variant_plan(options, log)
    info = plan.data.info
    estimator_trials = build_estimator_trials(options, info, sweeps)
    factory = plan.trial_factory
    model_instances = [
        factory.build_model_instance(variant.spec, entries[variant.spec.name], variant.overrides)
        for variant in plan.variants
    ]
    with ModelStatsWorker(options.timeout) as stats_worker:
        all_stats = list(map(stats_worker.get_model_stats, model_instances))
    _report_model_failures(model_instances, stats_worker, log)
    trials = [
        factory.build_trial(
            variant.spec, entries[variant.spec.name], model_stats.structure, variant.overrides, variant.swept_values
        )
        for variant, model_stats in zip(plan.variants, all_stats, strict=True)
    ]
    if "accuracy" in options.measure:
        validate_evaluation_only_trials(trials, all_stats, options, info)
    builder = PlanBuilder(plan, options.format_command("run"), _get_run_identity(plan.options, info))
    builder.add_data(plan.data)
    for trial, model_stats in zip(trials, all_stats, strict=True):
        builder.add_model_instance(factory.get_model_instance(trial), trial.recipe, model_stats)
        if "accuracy" in options.measure:
            builder.add_trials(trial)
        if "speed" in options.measure:
            builder.add_benchmarks(trial, plan.modes)
        if "layers" in options.measure:
            builder.add_profile_benchmarks(trial)
    for trial in estimator_trials:
        builder.add_trials(trial)
    return builder.build()


def plan_variants(options: Options, log: LogFunction) -> VariantPlan:
    """Return the data and the model variants that `check` and `history` compare across commits."""
    if estimators := get_requested_estimators(options):
        raise BadInputError(
            f"`check` and `history` require neural networks in --models; got {estimators[0]}, "
            "which is not a neural network. Remove it from --models."
        )
    return _build_variant_plan(options, log)[0]


def _get_default_models(options: Options, log: LogFunction) -> tuple[str, ...]:
    is_custom_dataset = options.has_dataset and options.dataset.lower() not in get_dataset_registry()
    if not is_custom_dataset or load_dataset(options, log).info.kind is DatasetType.IMAGES:
        return DEFAULT_IMAGE_MODELS
    return tuple(model for model in DEFAULT_TABLE_MODELS if not (options.no_boosting and is_named_estimator(model)))


def _build_variant_plan(
    options: Options, log: LogFunction
) -> tuple[VariantPlan, dict[str, ModelEntry], dict[str, Sweep]]:
    _validate_grid_size(options)
    specs = _resolve_model_specs(options)
    recipe_source_model = _resolve_recipe_source_model(options, specs)
    entries = {spec.name: _load_entry_or_placeholder(spec) for spec in specs}
    sweeps = assign_sweeps(options, entries, get_requested_estimators(options))
    options = replace(options, set={name.removeprefix(RECIPE_PREFIX): values for name, values in options.set.items()})
    settings = RunSettings.from_options(_apply_swept_timing_options(options))
    data = load_run_data(options, log)
    info = data.info
    if "robustness" in options.measure and info.kind is not DatasetType.IMAGES:
        raise BadInputError(
            f"--measure robustness requires images; got {info.name}, of type {info.kind}. "
            "Remove robustness from --measure."
        )
    source_recipe = _load_source_recipe(recipe_source_model, data, options.timeout) if recipe_source_model else None

    specs = assign_weights(specs, options, info)
    data = hold_out_unseen_samples(data, specs, options, log)
    swept_names = _list_swept_names(options)
    variants = []
    for spec in specs:
        if spec.weights or spec.normalization:
            entries[spec.name] = _load_entry_or_placeholder(spec)
        if entries[spec.name].images_only and info.kind is not DatasetType.IMAGES:
            raise BadInputError(
                f"--models {spec.name} requires images; got {info.name}, of type {info.kind}, whose features have "
                "no spatial order. Use --models mlp,mlp-table; or, if the columns are pixels, pass --input-shape."
            )
        if entries[spec.name].tables_only and info.kind is DatasetType.IMAGES:
            raise BadInputError(
                f"--models {spec.name} requires a table; got {info.name}, of type {info.kind}. "
                "Pass a table as --dataset, or use --models mlp."
            )
        for values in expand_grid(sweeps[spec.name]):
            variants.append(ModelVariant(spec, values, {name: values[name] for name in swept_names if name in values}))
    plan = VariantPlan(**vars(settings), data=data, variants=tuple(variants), source_recipe=source_recipe)
    return plan, entries, sweeps


def _list_swept_names(options: Options) -> list[str]:
    return sorted(name for name, values in options.set.items() if len(values) > 1)


def _get_run_identity(options: Options, info: DataInfo) -> dict[str, object]:
    """Return the option values that a later command must match to resume the run."""
    return {
        "recipe": options.recipe,
        "epochs": options.epochs,
        "fixed": {name: values[0] for name, values in options.set.items() if len(values) == 1},
        "swept": _list_swept_names(options),
        **{name: value for name in ("tune", "mean", "std", "metric") if (value := getattr(options, name))},
        "dataset": [info.name, info.input_shape, info.folds, info.log_target],
    }


def _load_entry_or_placeholder(spec: ModelSpec) -> ModelEntry:
    try:
        return load_model_entry(spec)
    except ModelError:  # The error is raised again and recorded when the model stats are measured.
        return ModelEntry(spec.name, lambda **arguments: nn.Module())


def _report_model_failures(
    model_instances: list[ModelInstanceSpec], stats_worker: ModelStatsWorker, log: LogFunction
) -> None:
    """Log the models that failed to build or run, before any training starts.

    Raise BadInputError instead if every model is invalid, or if a built-in model is invalid with its --set arguments.
    """
    for model_instance in model_instances:
        spec = model_instance.model
        if model_instance.id in stats_worker.invalid_model_ids and spec.arguments and not is_user_model(spec):
            raise BadInputError(stats_worker.get_model_stats(model_instance).status.reason)
    status_by_model = {
        model_stats.model: model_stats.status
        for model_stats in map(stats_worker.get_model_stats, model_instances)
        if not model_stats.status.ok
    }
    if model_instances and all(
        model_instance.id in stats_worker.invalid_model_ids for model_instance in model_instances
    ):
        raise BadInputError(
            "\n".join(f"{status.reason}\n{status.traceback}".strip() for status in status_by_model.values())
        )
    for model, status in status_by_model.items():
        log(f"{model}: {status}")


def _resolve_recipe_source_model(options: Options, specs: list[ModelSpec]) -> ModelSpec | None:
    """Return the model that --recipe specifies, or None if --recipe is one of RECIPES.

    The model may be one of `specs` or any other value that --models accepts.
    """
    if options.recipe in RECIPES:
        return None
    specs_by_name = {name: ModelSpec(name, name) for name in get_model_registry()} | {spec.name: spec for spec in specs}
    if options.recipe in specs_by_name:
        return specs_by_name[options.recipe]
    if ":" in options.recipe or options.recipe.endswith(".py") or options.recipe.lower() in specs_by_name:
        return resolve_model_spec(options.recipe)
    raise make_unknown_name_error("--recipe value", options.recipe, [*RECIPES, *specs_by_name])


def _load_source_recipe(source_model: ModelSpec, data: RunData, timeout: float) -> Recipe:
    factory = TrialFactory(data.info, RecipeOptions(), data.example_inputs)
    entry = load_model_entry(source_model)
    model_stats = ModelStats("", source_model.name, OK)
    if data.info.kind is DatasetType.IMAGES and "tuned" not in entry.recipes:
        with ModelStatsWorker(timeout) as stats_worker:
            model_stats = stats_worker.get_model_stats(factory.build_model_instance(source_model, entry, {}))
    if not model_stats.status.ok:
        raise BadInputError(f"Cannot get the recipe of {source_model.name} for --recipe: {model_stats.status}")
    return factory.build_trial(source_model, entry, model_stats.structure, {}, {}).recipe


def _apply_swept_timing_options(options: Options) -> Options:
    """Return `options` with `batch_sizes` and `modes` defaulting to the swept `batch_size` and `mode` values."""
    batch_sizes: Any = options.set.get("batch_size", ())
    modes: Any = tuple(mode for mode in options.set.get("mode", ()) if mode in MODES)
    return replace(
        options,
        batch_sizes=options.batch_sizes or (batch_sizes if len(batch_sizes) > 1 else None),
        modes=options.modes or (modes if len(modes) > 1 else None),
    )


def _validate_grid_size(options: Options) -> None:
    grid_size = math.prod(len(values) for values in options.set.values())
    trial_count = (
        (grid_size * len(options.seeds) + (options.tune or 0)) * len(options.models or ()) * (options.folds or 1)
    )
    if trial_count > MAX_TRIALS:
        raise BadInputError(
            f"--models, --set, --seeds, --folds and --tune yield {trial_count:,} trials, "
            f"which exceeds the limit of {MAX_TRIALS:,}. Sweep fewer values."
        )


def _resolve_model_specs(options: Options) -> list[ModelSpec]:
    specs = []
    name_counts: Counter[str] = Counter(NAMED_ESTIMATORS.keys())
    for model in filterfalse(is_named_estimator, options.models or ()):
        spec = resolve_model_spec(model, options.pretrained)
        name_counts[spec.name] += 1
        # An nn.Module instance is named after its class, so duplicate names get a numeric suffix.
        if name_counts[spec.name] > 1 and not isinstance(model, nn.Module):
            raise BadInputError(
                f"--models requires unique names; got a second model named {spec.name!r}. Rename its file or function."
            )
        specs.append(
            spec if name_counts[spec.name] == 1 else replace(spec, name=f"{spec.name}-{name_counts[spec.name]}")
        )
    if options.pretrained and not any(spec.pretrained for spec in specs):
        model_names = format_truncated_list([*(spec.name for spec in specs), *get_requested_estimators(options)], 10)
        raise BadInputError(f"--pretrained requires a model such as timm:resnet18 in --models; got {model_names}.")
    return specs
