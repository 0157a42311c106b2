"""Format migrations that keep the runs of earlier releases readable and resumable."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bench.config.recipe import RECIPE_FIELDS, Recipe
from bench.storage.run_directory import get_predictions_path, get_thumbnails_path, read_arrays

FORMAT_VERSION = 4

# Formats 1 and 2 identified a model by source digests. This file maps the digests of the released registry models to
# fingerprints. It describes past releases, so do not edit it when a model or a recipe changes.
RELEASED_MODELS_PATH = Path(__file__).with_name("released_models.json")
_FORMAT_1_RECIPE_FIELDS = {
    *("epochs", "batch_size", "min_steps", "optimizer", "lr", "lr_width", "muon_lr", "momentum", "weight_decay"),
    *("schedule", "warmup", "hold", "label_smoothing", "flip", "shift", "cutout", "inputs", "damping"),
    *("frequencies", "components", "first_resolution", "resize", "init", "keep", "mode"),
}
_FORMAT_1_KILLED = "out of memory, most likely: the system killed the process"
_FORMAT_2_KILLED = "out of memory: most likely, as the system killed the process"
# Up to format 3, model families and perturbations were stored as the descriptions that are the keys of both dicts.
_FORMAT_3_FAMILIES = {
    "MLPs": "mlp",
    "convolutional networks with BatchNorm": "cnn_with_batch_norm",
    "convolutional networks without BatchNorm": "cnn_without_batch_norm",
    "depthwise networks": "depthwise",
    "transformers and mixers": "token_based",
    "other networks": "other",
}
_FORMAT_3_PERTURBATIONS = {
    "unchanged": "none",
    "moved 1 px": "translate_1",
    "moved 2 px": "translate_2",
    "moved 4 px": "translate_4",
    "flipped": "hflip",
    "rotated 15°": "rotate_15",
    "rotated 90°": "rotate_90",
    "noise 0.1": "gaussian_noise",
    "half contrast": "half_contrast",
}


def migrate_document(document: Any, version: int) -> None:
    """Convert the parsed JSON `document` from format `version` to the current format, in place.

    A new field that has a default requires no migration.
    """
    for target_version, migration in _MIGRATIONS.items():
        if version < target_version:
            migration(document)


def _migrate_to_2(document: Any) -> None:
    for section in ("sizes", "cases", "trials"):
        for record in document[section].values():
            if record["status"] == _FORMAT_1_KILLED:
                record["status"] = _FORMAT_2_KILLED
    for benchmark in document["cases"].values():
        for timing in benchmark["rounds"]:
            if "reference" in timing:
                timing["references"] = {"matrix product": timing.pop("reference")}
                timing["step_seconds"] = statistics.median(timing["blocks"])
    for dataset in document["datasets"].values():
        for column in dataset["columns"]:
            if "unreadable" not in column and column["kind"] in ("number", "date") and column["remark"]:
                # In format 1, `remark` starts with the count.
                column["unreadable"] = int(column["remark"].split()[0])


def _migrate_to_3(document: Any) -> None:
    _migrate_to_2(document)  # Early format 2 files still contain some format 1 fields.
    for model_stats in document["sizes"].values():
        is_from_registry = ":" not in model_stats.get("spec", {}).get("reference", ":")
        for model in _read_released_models() if is_from_registry else ():
            if model_stats.get("code") in model["code"] or model_stats.get("syntax") == model["syntax"]:
                model_stats["fingerprints"] = model["fingerprints"]


def _migrate_to_4(document: Any) -> None:
    for section in ("sizes", "cases", "profiles", "trials", "search_trials"):
        for record in document[section].values():
            record["status"] = _parse_status(record["status"])
    for dataset in document["datasets"].values():
        _rename_keys(dataset, doubts="caveats")
    for model_stats in document["sizes"].values():
        if architecture := model_stats.get("structure"):
            architecture["family"] = _FORMAT_3_FAMILIES[architecture["family"]]
        spec = model_stats.get("spec") or {}
        _rename_keys(spec, normalisation="normalization")
        _rename_keys(spec.get("normalization") or {}, deviation="std")
    for trial in document["trials"].values():
        test = trial.get("test") or {}
        _rename_keys(test, trivial="dummy_scores", disturbed="perturbed_scores", disturbed_samples="perturbed_samples")
        if scores := test.get("perturbed_scores"):
            test["perturbed_scores"] = {_FORMAT_3_PERTURBATIONS[label]: score for label, score in scores.items()}


def _parse_status(text: str) -> dict[str, str]:
    """Split the `text` "OUTCOME: REASON", which a traceback may follow on further lines, into its fields."""
    summary, heading, frames = text.partition("\nTraceback")
    outcome, _, reason = summary.partition(": ")
    return {"outcome": outcome.replace(" ", "_"), "reason": reason, "traceback": heading.lstrip() + frames}


def _rename_keys(record: dict[str, Any], **new_keys: str) -> None:
    for old_key in new_keys.keys() & record.keys():
        record[new_keys[old_key]] = record.pop(old_key)


_MIGRATIONS: dict[int, Callable[[Any], None]] = {2: _migrate_to_2, 3: _migrate_to_3, 4: _migrate_to_4}


@cache
def _read_released_models() -> list[Any]:
    return json.loads(RELEASED_MODELS_PATH.read_bytes())


def read_thumbnails(run_directory: Path, trial_name: str) -> dict[int, np.ndarray]:
    """Return the thumbnails of a run of any format, keyed by dataset row index."""
    arrays = read_arrays(get_thumbnails_path(run_directory))
    if "row" not in arrays:  # Format 1 stored the first test samples, whose rows are in a trial's predictions.
        arrays = read_arrays(get_predictions_path(run_directory, trial_name)) | arrays
    return dict(zip(arrays.get("row", []), arrays.get("pixels", []), strict=False))


def get_recipe_digest_fields(recipe: Recipe) -> dict[str, object]:
    """Return the fields of `recipe` that are included in a trial digest.

    A field added after format 1 is included only if it differs from its default, so stored digests remain valid.
    """
    return {
        name: value
        for name, value in asdict(recipe).items()
        if name in _FORMAT_1_RECIPE_FIELDS or value != RECIPE_FIELDS[name].default
    }
