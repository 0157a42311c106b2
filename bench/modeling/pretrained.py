"""Assign --weights files to models and resolve their input normalization, which is never inferred."""

import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.config.options import Options
from bench.config.specs import ModelSpec, PretrainedInputConfig, TrialSpec, WeightsFile
from bench.data.images.pixels import MAX_DEFAULT_SIDE, UINT8_RANGE, UNIT_RANGE
from bench.errors import BadInputError, format_truncated_list, make_unknown_name_error
from bench.modeling.weights import compute_file_sha256, get_target_names, read_pretraining_metadata, read_weights
from bench.registry.lookup import get_model_registry, load_model_entry
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ModelStats

_MAX_LISTED_NAMES = 5
_NORMALIZATION_HINT = "Pass --mean and --std, for pixels from 0 to 1; --mean 0 --std 1 only divides by 255."


def assign_weights(specs: list[ModelSpec], options: Options, info: DataInfo) -> list[ModelSpec]:
    specs_by_name = {spec.name: spec for spec in specs}
    user_normalization = _get_user_normalization(options, info)
    if options.weights and not specs:
        model_names = ", ".join(map(str, options.models or ()))
        raise BadInputError(f"--weights requires a neural network in --models; got {model_names}.")
    if user_normalization and not options.weights:
        spec = _select_pretrained_model(
            specs,
            f"--mean applies to one pretrained model, but --models has {len(specs)}: "
            f"{format_truncated_list(list(specs_by_name), _MAX_LISTED_NAMES)}. Run the pretrained model separately.",
        )
        default_inputs = load_model_entry(spec).pretrained_inputs
        specs_by_name[spec.name] = replace(
            spec, normalization=replace(user_normalization, size=default_inputs.size if default_inputs else 0)
        )
    for argument in options.weights:
        spec, path = _parse_weights_argument(argument, specs)
        specs_by_name[spec.name] = _attach_weights(spec, path, user_normalization, options, info)
    return list(specs_by_name.values())


def _parse_weights_argument(argument: str, specs: list[ModelSpec]) -> tuple[ModelSpec, Path]:
    name, separator, file = argument.partition("=")
    # A checkpoint file name may contain "=" as part of a swept value.
    if not separator or Path(argument).expanduser().exists():
        names = " or ".join(spec.name for spec in specs)
        spec = _select_pretrained_model(
            specs, f"Specify the model for {argument}: --weights NAME={argument}, where NAME is {names}."
        )
        return spec, Path(argument).expanduser().absolute()
    for spec in specs:
        if spec.name == name:
            return spec, Path(file).expanduser().absolute()
    raise make_unknown_name_error("model for --weights", name, [spec.name for spec in specs])


def _select_pretrained_model(specs: list[ModelSpec], error_message: str) -> ModelSpec:
    """Return the only model in `specs` that is not built in or, if all are built in, the only model.

    Raise BadInputError with `error_message` if several models qualify.
    """
    candidates = [spec for spec in specs if spec.reference not in get_model_registry()] or specs
    if len(candidates) > 1:
        raise BadInputError(error_message)
    return candidates[0]


def _attach_weights(
    spec: ModelSpec, path: Path, user_normalization: PretrainedInputConfig | None, options: Options, info: DataInfo
) -> ModelSpec:
    if spec.pretrained:
        raise BadInputError(
            f"--pretrained and --weights {path} both set the weights of {spec.name}. Pass only one of them."
        )
    metadata = read_weights(path).metadata
    is_checkpoint = "images" in metadata and "table" in metadata
    spec = replace(spec, weights=WeightsFile(str(path), compute_file_sha256(path), is_checkpoint))
    if "accuracy" not in options.measure:
        return spec
    if (
        options.epochs == 0
        and is_checkpoint
        and metadata.get("targets", get_target_names(info)) != get_target_names(info)
    ):
        raise BadInputError(
            f"--epochs 0 requires the targets of --weights {path} to match those of {info.name}; "
            f"got {reprlib.repr(metadata['targets'])}, expected {reprlib.repr(get_target_names(info))}. "
            "Pass --epochs 1 or more."
        )
    if info.kind is not DatasetType.IMAGES:
        _require_same_columns(path, read_pretraining_metadata(path).encoding.columns if is_checkpoint else [], info)
        return spec
    if options.epochs == 0 and is_checkpoint and metadata.get("input_shape", info.input_shape) != info.input_shape:
        raise BadInputError(
            f"{path} was trained on images of shape {metadata['input_shape']}; got {info.input_shape}. "
            "Pass its --image-size, or --epochs 1 or more to fine-tune it."
        )
    stored_normalization = _get_stored_normalization(path, metadata)
    if user_normalization:
        return replace(
            spec,
            normalization=replace(user_normalization, size=stored_normalization.size if stored_normalization else 0),
        )
    if stored_normalization is None:
        raise BadInputError(
            f"--weights {path} does not specify its model's input normalization: expected the metadata keys "
            f"'mean' and 'std'; got the keys {reprlib.repr(list(metadata))}. {_NORMALIZATION_HINT}"
        )
    return replace(spec, normalization=stored_normalization)


def _require_same_columns(path: Path, trained_columns: list[str], info: DataInfo) -> None:
    if not trained_columns:
        raise BadInputError(
            f"--weights {path} does not specify how table columns are encoded, which {info.name} (type {info.kind}) "
            "requires. Pass the checkpoint of a run on a table."
        )
    columns = {column.name for column in info.columns if column.is_feature}
    if missing_columns := set(trained_columns) - columns:
        raise BadInputError(
            f"--weights {path} was trained on the columns {', '.join(sorted(missing_columns))}, which {info.name} "
            f"lacks; got the feature columns {format_truncated_list(sorted(columns), _MAX_LISTED_NAMES)}."
        )


def _get_user_normalization(options: Options, info: DataInfo) -> PretrainedInputConfig | None:
    if options.mean is None:
        return None
    if info.kind is not DatasetType.IMAGES:
        raise BadInputError(
            f"--mean and --std apply to images; got {info.name}, of type {info.kind}. Omit both options."
        )
    return _parse_normalization(options.mean, options.std, 0, "--mean and --std")


def _get_stored_normalization(path: Path, metadata: dict[str, Any]) -> PretrainedInputConfig | None:
    if isinstance(scaling := metadata.get("images"), dict):
        return _parse_normalization(
            scaling["mean"], scaling["deviation"], scaling.get("size", 0), f"The mean and std in {path}"
        )
    if "mean" in metadata and "std" in metadata:
        return _parse_normalization(metadata["mean"], metadata["std"], 0, f"The mean and std in {path}")
    return None


def _parse_normalization(mean: Any, std: Any, size: int, source: str) -> PretrainedInputConfig:
    try:
        values = [tuple(np.asarray(channel_values, float).ravel().tolist()) for channel_values in (mean, std)]
    except (TypeError, ValueError):
        values = [(), ()]
    if any(len(channel_values) not in (1, 3) for channel_values in values):
        requirement = "be one or three numbers each"
    elif min(values[1]) <= 0:
        requirement = "satisfy std > 0"
    elif max(map(abs, values[0])) > 1:
        requirement = "satisfy -1 <= mean <= 1"
    else:
        return PretrainedInputConfig(values[0], values[1], size)
    raise BadInputError(f"{source} must {requirement}, for pixels from 0 to 1; got mean={mean}, std={std}.")


def validate_evaluation_only_trials(
    trials: list[TrialSpec], all_stats: list[ModelStats], options: Options, info: DataInfo
) -> None:
    """Raise BadInputError unless every trial with 0 epochs has pretrained weights and known input preprocessing.

    `all_stats` has one entry for each element of `trials`.
    """
    evaluation_only = [
        (trial, model_stats) for trial, model_stats in zip(trials, all_stats, strict=True) if not trial.recipe.epochs
    ]
    nothing_is_pretrained = (
        options.epochs == 0 and not evaluation_only and all(model_stats.status.ok for model_stats in all_stats)
    )
    if nothing_is_pretrained or any(
        model_stats.status.ok and not model_stats.is_pretrained for _, model_stats in evaluation_only
    ):
        untrained_names = {
            model_stats.model
            for _, model_stats in evaluation_only or zip(trials, all_stats, strict=True)
            if model_stats.status.ok and not model_stats.is_pretrained
        }
        model_names = sorted(untrained_names or map(str, options.models or ()))
        raise BadInputError(
            "With 0 epochs only pretrained weights can be evaluated; got no pretrained weights for "
            f"{format_truncated_list(model_names, _MAX_LISTED_NAMES)}. Pass --weights FILE, or --epochs 1 or more."
        )
    for trial, _ in evaluation_only:
        spec = trial.model
        if spec.pretrained:
            raise BadInputError(
                f"With --pretrained, {spec.name} has a new output layer, which must be trained; "
                f"got epochs={trial.recipe.epochs}. Pass --epochs 1 or more."
            )
        if not (spec.normalization or spec.weights):
            hint = (
                _NORMALIZATION_HINT
                if info.kind is DatasetType.IMAGES
                else "For a table, pass a run's checkpoint as --weights."
            )
            raise BadInputError(
                f"The input normalization of {spec.name} is unknown: epochs={trial.recipe.epochs} requires --weights, "
                f"or --mean and --std; got neither. {hint}"
            )
        may_be_downscaled = info.input_shape[1:] == [MAX_DEFAULT_SIDE] * 2 and not options.image_size
        if may_be_downscaled and not (spec.weights and spec.weights.is_checkpoint):
            raise BadInputError(
                f"epochs={trial.recipe.epochs} requires --image-size for {info.name}: its input shape is "
                f"{info.input_shape}, and by default larger images are downscaled to {MAX_DEFAULT_SIDE} pixels. "
                f"Set --image-size to the size that {spec.name} was trained on."
            )
        if info.value_range not in (None, UNIT_RANGE, UINT8_RANGE):
            raise BadInputError(
                f"{spec.name} requires pixels from 0 to 1 or to 255; got the range {info.value_range} in {info.name}. "
                "Pass unnormalized images."
            )
