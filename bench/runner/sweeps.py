"""Assigning the values of --set to models, and expanding them to a grid."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from bench.config.options import ModelReference, Options
from bench.config.recipe import RECIPE_FIELDS, Recipe
from bench.config.specs import MODEL_PREFIX, RECIPE_PREFIX, ModelSpec, Overrides, OverrideValue, TrialSpec
from bench.errors import BadInputError, make_unknown_name_error
from bench.modeling.constructors import BuilderSignature, read_signature
from bench.registry.entries import ModelEntry
from bench.storage.data_info import DataInfo, DatasetType
from bench.training.trial import NAMED_ESTIMATORS

Sweep = Mapping[str, Sequence[OverrideValue]]


def expand_grid(sweep: Sweep) -> list[Overrides]:
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def assign_sweeps(
    options: Options, entries: dict[str, ModelEntry], requested_estimators: Collection[str]
) -> dict[str, Sweep]:
    """Return the --set values that apply to each neural network and named estimator.

    `requested_estimators` lists the named estimators in --models.
    """
    signatures = {model: read_signature(entry.build) for model, entry in entries.items()}
    sweeps: dict[str, dict[str, Sequence[OverrideValue]]] = {model: {} for model in [*entries, *NAMED_ESTIMATORS]}
    for key, raw_values in options.set.items():
        _require_unambiguous_field(key, signatures)
        name = key.removeprefix(RECIPE_PREFIX) if key.removeprefix(RECIPE_PREFIX) in RECIPE_FIELDS else key
        values = [_validate_sweep_value(name, value) for value in raw_values]
        matching_models = _find_models_accepting_field(name, signatures)
        # An estimator that is included by default receives an override only if no neural network accepts it.
        estimators = [
            estimator
            for estimator in NAMED_ESTIMATORS.values()
            if name in estimator.hyperparameters and (estimator.name in requested_estimators or not matching_models)
        ]
        if name in RECIPE_FIELDS and not matching_models:
            raise BadInputError(
                f"--set {name} requires a neural network in --models; got {', '.join(requested_estimators)}. "
                f"Valid fields: {', '.join(_list_valid_fields({}, requested_estimators))}."
            )
        if not (matching_models or estimators):
            raise make_unknown_name_error("field for --set", name, _list_valid_fields(signatures, requested_estimators))
        for model in matching_models:
            sweeps[model][name] = values
        for estimator in estimators:
            sweeps[estimator.name][name] = [
                estimator.hyperparameters[name].validate_value(raw_value, f"--set {name}", strict=True)
                for raw_value in raw_values
            ]
    return dict(sweeps)


def _require_unambiguous_field(name: str, signatures: dict[str, BuilderSignature]) -> None:
    for model, signature in signatures.items():
        if name in RECIPE_FIELDS and signature.has_field(name):
            raise BadInputError(
                f"--set {name} is ambiguous: `{name}` is both a recipe field and an argument of {model}. "
                f"Pass --set {RECIPE_PREFIX}{name}=VALUE or --set {MODEL_PREFIX}{name}=VALUE."
            )


def _validate_sweep_value(name: str, value: OverrideValue) -> OverrideValue:
    if name in RECIPE_FIELDS:
        return RECIPE_FIELDS[name].validate_value(value, f"--set {name}", strict=True)
    if isinstance(value, float) and not math.isfinite(value):
        raise BadInputError(f"--set {name} requires finite numbers; got {value}.")
    return value


def _find_models_accepting_field(name: str, signatures: dict[str, BuilderSignature]) -> list[str]:
    if name in RECIPE_FIELDS:
        return list(signatures)
    path = name.removeprefix(MODEL_PREFIX)
    explicit_matches = [model for model, signature in signatures.items() if signature.has_field(path)]
    # A builder with **kwargs receives only fields that no other model declares. Building the model validates them.
    kwargs_matches = [model for model, signature in signatures.items() if signature.accepts_kwargs and "." not in path]
    return explicit_matches or kwargs_matches


def _list_valid_fields(signatures: dict[str, BuilderSignature], estimators: Collection[str]) -> list[str]:
    names = [*RECIPE_FIELDS] if signatures else []
    names += [name for signature in signatures.values() for name in signature.list_fields()]
    names += [name for estimator in estimators for name in NAMED_ESTIMATORS[estimator].hyperparameters]
    return list(dict.fromkeys(names))


def is_named_estimator(model: ModelReference) -> bool:
    return isinstance(model, str) and model.lower() in NAMED_ESTIMATORS


def get_requested_estimators(options: Options) -> list[str]:
    """Return the lowercase names of the named estimators in `options.models`."""
    return [str(model).lower() for model in options.models or () if is_named_estimator(model)]


def build_estimator_trials(options: Options, info: DataInfo, sweeps: dict[str, Sweep]) -> list[TrialSpec]:
    """Return one trial per named estimator and sweep point.

    `sweeps` maps each estimator to its --set values. A run that trains on a table includes an estimator by default,
    even if --models does not list it.
    """
    requested_names = get_requested_estimators(options)
    measures_accuracy = "accuracy" in options.measure
    trials = []
    for name, estimator in NAMED_ESTIMATORS.items():
        is_included_by_default = info.kind is DatasetType.TABLE and not options.no_boosting
        if name in requested_names and options.no_boosting:
            raise BadInputError(f"--models includes {name}, but --no-boosting excludes it. Pass only one of them.")
        if name in requested_names and info.kind not in (DatasetType.TABLE, DatasetType.VECTORS):
            raise BadInputError(
                f"--models {name} requires a table or feature vectors; got {info.name}, of type {info.kind}. "
                "Pass a table as --dataset, with its --target."
            )
        if not (measures_accuracy and (is_included_by_default or name in requested_names)):
            if sweeps[name]:
                raise BadInputError(
                    f"--set {min(sweeps[name])} applies to {name}, which this run does not train. Expected --measure "
                    f"accuracy on a table, without --no-boosting; got --measure {','.join(options.measure)} on "
                    f"{info.kind} data{' with --no-boosting' if options.no_boosting else ''}."
                )
            continue
        for values in expand_grid(sweeps[name]):
            spec = ModelSpec(name, name, estimator.defaults | values)
            swept_values = {key: value for key, value in values.items() if len(sweeps[name][key]) > 1}
            trials.append(TrialSpec(spec, info.name, Recipe(), setting=swept_values, user_fields=tuple(values)))
    return trials
