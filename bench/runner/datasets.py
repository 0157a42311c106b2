"""The data of a plan: a dataset (test split disjoint from the --weights training data), a shape, or examples."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from bench.config.options import Options, PythonObject
from bench.config.specs import ModelSpec, compute_digest, is_image_shape
from bench.data import builtin
from bench.data.dataset import Dataset, SeenSampleMasks
from bench.data.loading import LogFunction, load_dataset
from bench.errors import BadInputError, DataUnavailableError, format_error, format_truncated_list
from bench.modeling.adapters import ExampleInputs
from bench.modeling.weights import read_pretraining_metadata
from bench.registry.importing import import_user_file
from bench.registry.lookup import (
    get_dataset_registry,
)
from bench.reporting.method import summarize_dataset
from bench.runner.plan import RunData
from bench.storage.data_info import DataInfo, DatasetType
from bench.tasks import UNLABELED

MAX_INPUT_VALUES = 10**8


def describe_inputs(options: Options) -> tuple[DataInfo, bytes | None]:
    """Return the DataInfo of the inputs, and the example inputs pickled for a worker (None for --input-shape)."""
    num_outputs = options.outputs or 0
    if options.input_shape:
        shape = list(options.input_shape)
        if math.prod(shape) > MAX_INPUT_VALUES:
            raise BadInputError(
                f"--input-shape {shape} has {math.prod(shape):,} values per sample, "
                f"which exceeds the limit of {MAX_INPUT_VALUES:,}."
            )
        kind = DatasetType.IMAGES if is_image_shape(shape) else DatasetType.VECTORS
        return DataInfo(
            f"inputs of {_format_input_shape(shape)}", kind, UNLABELED, shape, num_outputs, mirror=True
        ), None
    examples = ExampleInputs.from_value(_load_example_inputs(options.example_inputs or ""))
    batched_tensors = list(filter(examples.is_batched, examples.tensors))
    name = (
        f"example inputs of {' and '.join(_format_input_shape(tensor.shape[1:]) or '1' for tensor in batched_tensors)}"
    )
    value_count = sum(tensor[0].numel() for tensor in batched_tensors)
    return DataInfo(name, DatasetType.EXAMPLES, UNLABELED, [value_count], num_outputs), cloudpickle.dumps(examples)


def _format_input_shape(shape: Any) -> str:
    return " x ".join(map(str, shape))


def _load_example_inputs(reference: str) -> object:
    if isinstance(reference, PythonObject):
        return reference.value
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise BadInputError(
            f"--example-inputs must be FILE.py:NAME of a batch or of a function that returns one; got {reference}."
        )
    module, _ = import_user_file(Path(file).expanduser().absolute())
    if not hasattr(module, name):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise BadInputError(
            f"--example-inputs {reference}: {file} has no attribute {name!r}. Expected the name of a batch or of a "
            f"function that returns one; it defines {format_truncated_list(public_names, 10) or 'no public name'}."
        )
    attribute = getattr(module, name)
    try:
        return attribute() if callable(attribute) else attribute
    except Exception as error:
        raise BadInputError(
            f"--example-inputs {reference} failed: {format_error(error)}. "
            f"Expected {name}() to return a batch when called without arguments."
        ) from error


def hold_out_unseen_samples(data: RunData, specs: list[ModelSpec], options: Options, log: LogFunction) -> RunData:
    """Return `data` with a test split that excludes the training and validation samples of `specs`' checkpoints.

    All models of the run use the new split, so that their scores can be paired.
    """
    paths = [Path(spec.weights.path) for spec in specs if spec.weights and spec.weights.is_checkpoint]
    original = data.dataset
    if not (paths and original and "accuracy" in options.measure):
        return data
    exposures = {path: _find_exposure(path, original, options, log) for path in paths}
    caveats = [
        f"The training samples of {path.name} are unknown. If any are in the test split, its score is overestimated."
        for path, exposure in exposures.items()
        if exposure is None
    ]
    dataset = original
    if known_exposures := [exposure for exposure in exposures.values() if exposure]:
        exposure = SeenSampleMasks(*(np.any(masks, axis=0) for masks in zip(*known_exposures, strict=True)))
        dataset = Dataset(original.directory, original.folds, options.metric, exposure)
    folds = range(original.folds or 1)
    removed_count = sum(
        len(np.setdiff1d(original.get_split(fold).test, dataset.get_split(fold).test, assume_unique=True))
        for fold in folds
    )
    dataset.validate_metric()
    info = dataset.info
    if removed_count:
        hashes = [np.sort(dataset.keys[dataset.get_split(fold).test]).tobytes().hex() for fold in folds]
        note = (
            f"{removed_count:,} samples were removed from the test split, because the --weights checkpoint was trained "
            "or validated on them. "
            f"{sum(len(dataset.get_split(fold).test) for fold in folds):,} unseen samples are tested."
        )
        log(note)
        info = replace(info, fingerprint=compute_digest(info.fingerprint, hashes), notes=[*info.notes, note])
    return RunData(replace(info, caveats=[*info.caveats, *caveats]), dataset)


def _find_exposure(path: Path, dataset: Dataset, options: Options, log: LogFunction) -> SeenSampleMasks | None:
    """Return the masks of the samples in `dataset` that the checkpoint at `path` was trained or validated on.

    Return None if the checkpoint has no sample hashes, or if identical rows are distinct samples in `dataset`.
    """
    pretraining = read_pretraining_metadata(path)
    if pretraining.seen_samples is None or dataset.info.repeats_are_samples:
        return None
    trained_shape = pretraining.input_shape
    if dataset.info.kind is DatasetType.IMAGES and trained_shape[1:] != dataset.info.input_shape[1:]:
        # Image hashes are computed from the pixels at the training resolution.
        is_square = trained_shape[1:] == trained_shape[-1:] * 2
        dataset = load_dataset(replace(options, image_size=trained_shape[-1] if is_square else None), log)
    hashes = dataset.hash_rows(pretraining.encoding.columns if dataset.info.kind is DatasetType.TABLE else [])
    training_mask = pretraining.seen_samples.training.contains(hashes)
    return SeenSampleMasks(training_mask, training_mask | pretraining.seen_samples.validation.contains(hashes))


def load_run_data(options: Options, log: LogFunction) -> RunData:
    if not options.has_dataset:
        info, example_inputs = describe_inputs(options)
        return RunData(info, example_inputs=example_inputs)
    problems = []
    entry = get_dataset_registry().get(options.dataset.lower())
    # `load_dataset` rejects --input-shape for a built-in dataset.
    if not entry or "accuracy" in options.measure or options.input_shape:
        try:
            dataset = load_dataset(options, log)
        except DataUnavailableError as error:
            log(str(error))
            problems.append(str(error))
        else:
            if not entry:
                log("\n".join([*summarize_dataset(dataset.info), *dataset.info.caveats]))
            dataset.validate_metric()
            return RunData(dataset.info, dataset)
    assert entry is not None  # Size and speed measurements require only the shape of a built-in dataset.
    return RunData(builtin.describe_builtin_dataset(entry, options.image_size), problems=tuple(problems))
