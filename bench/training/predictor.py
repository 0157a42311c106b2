"""A model with its preprocessing, used for validation, test evaluation and `predict`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.modes import FP32, REFERENCE_MODE, Mode
from bench.config.specs import ModelInstanceSpec
from bench.device import (
    create_autocast_context,
    force_eager,
    resolve_mode_dtype,
)
from bench.errors import ModelChangedError, format_error
from bench.modeling.building import build_model
from bench.modeling.fingerprinting import find_model_change, find_output_change, record_checkpoint_outputs
from bench.modeling.optimization import make_forward_fn, move_to_device
from bench.modeling.preprocessing import ImageNormalizer, Preprocessor
from bench.modeling.weights import get_target_names, read_tensors, write_tensors
from bench.registry.entries import ModelEntry
from bench.registry.lookup import load_model_entry
from bench.storage.checkpoints import Observation, PixelScaling, SeenSamples, TableEncoding
from bench.storage.data_info import DataInfo
from bench.storage.records import ModelStats
from bench.storage.serialization import from_dict, from_json, to_dict
from bench.workers.model_worker import convert_to_worker_error
from bench.workers.worker import ProgressCallback

# The maximum input elements per evaluation batch, chosen so that a batch fits in the CPU caches.
_MAX_EVAL_BATCH_VALUES = 250 * 3072
_MIN_EVAL_BATCH_SIZE = 8
_MAX_EVAL_BATCH_SIZE = 2048
_GPU_BATCH_SIZE_FACTOR = 8


@dataclass
class Predictor:
    model: nn.Module
    preprocessor: Preprocessor
    device: torch.device
    encoding: TableEncoding
    temperature: float = 1.0

    def predict_outputs(self, inputs: np.ndarray, indices: np.ndarray | None = None) -> np.ndarray:
        """Return calibrated logits for each sample, or for regression one column in the target's units."""
        indices = np.arange(len(inputs)) if indices is None else indices
        raw_outputs = self.compute_raw_outputs(self.iter_batches(inputs, indices))
        return self.encoding.unscale_outputs(raw_outputs / self.temperature)

    def iter_batches(self, inputs: np.ndarray, indices: np.ndarray) -> Iterator[Tensor]:
        batch_size = self._compute_batch_size(inputs[0])
        for start in range(0, len(indices), batch_size):
            yield torch.from_numpy(inputs[indices[start : start + batch_size]]).to(self.device)

    @torch.no_grad()
    def compute_raw_outputs(self, batches: Iterable[Tensor], mode: Mode = FP32) -> np.ndarray:
        """Return the outputs as the loss function takes them, without calibration or target rescaling."""
        self.model.eval()
        forward = make_forward_fn(self.model, mode)

        def predict_batch(batch: Tensor) -> Tensor:
            if len(batch) == 1:  # A `squeeze()` in the model would remove a batch dimension of 1.
                return predict_batch(torch.cat([batch, batch]))[:1]
            return forward(self.preprocessor(batch))

        with force_eager(), create_autocast_context(self.device, resolve_mode_dtype(mode, self.device)):
            batch_outputs = [predict_batch(batch).float() for batch in batches]
        return torch.cat(batch_outputs).cpu().numpy()

    def _compute_batch_size(self, sample: np.ndarray) -> int:
        values_per_sample = self.preprocessor.size**2 * sample.shape[-1] if self.preprocessor.size else sample.size
        cpu_batch_size = min(
            max(_MAX_EVAL_BATCH_VALUES // values_per_sample, _MIN_EVAL_BATCH_SIZE), _MAX_EVAL_BATCH_SIZE
        )
        return cpu_batch_size * _GPU_BATCH_SIZE_FACTOR if self.device.type == "cuda" else cpu_batch_size

    def save(
        self, path: Path, data_info: DataInfo, seen_samples: SeenSamples, entry: ModelEntry, spec: ModelInstanceSpec
    ) -> None:
        """Write a checkpoint to `path`. Its reference outputs come from a newly built CPU model, as in `load`."""
        scaling = self.preprocessor.scaling if isinstance(self.preprocessor, ImageNormalizer) else None
        weights = self.model.state_dict()
        cpu_model = build_model(entry.disable_download(), spec)
        cpu_model.load_state_dict(weights)
        metadata = {
            "images": to_dict(scaling) if scaling else None,
            "table": {name: value for name, value in to_dict(self.encoding).items() if value is not None},
            "temperature": self.temperature,
            "targets": get_target_names(data_info),
            "input_shape": data_info.input_shape,
            "keys": list(weights),
            "outputs": to_dict(record_checkpoint_outputs(cpu_model, _create_preprocessor(scaling), spec.input_shape)),
            "seen_samples": to_dict(seen_samples),
        }
        write_tensors(path, weights, {name: json.dumps(value) for name, value in metadata.items()})

    @classmethod
    def load(
        cls,
        path: Path,
        entry: ModelEntry,
        spec: ModelInstanceSpec,
        mode: Mode,
        device: torch.device,
        adapt: bool = True,
    ) -> Self:
        """Load the checkpoint at `path`. Raise ModelChangedError unless the model of `entry` reproduces its outputs."""
        weights, metadata = read_tensors(path)
        encoding = from_json(TableEncoding, metadata["table"])
        # The input width depends on the categories in this fold's training split.
        if encoding.features:
            spec = replace(spec, input_shape=(encoding.width,), numeric_input_indices=encoding.numeric_input_indices)
        image_scaling = json.loads(metadata["images"])
        preprocessor = _create_preprocessor(from_dict(PixelScaling, image_scaling) if image_scaling else None)
        model = build_model(entry.disable_download(), spec, adapt)
        try:
            model.load_state_dict(_match_state_dict_keys(weights, json.loads(metadata.get("keys", "[]")), model))
        except RuntimeError as error:
            raise ModelChangedError(
                f"the stored weights do not match its state dict ({format_error(error)})"
            ) from error
        if adapt and "outputs" in metadata:
            stored_outputs = from_json(Observation, metadata["outputs"])
            if change := find_output_change(model, preprocessor, spec.input_shape, stored_outputs):
                raise ModelChangedError(change)
        move_to_device(model, preprocessor, spec.input_shape, mode, device, check_training=False)
        model.eval()
        return cls(model, preprocessor, device, encoding, float(metadata.get("temperature", 1)))


def _create_preprocessor(scaling: PixelScaling | None) -> Preprocessor:
    return ImageNormalizer(scaling) if scaling else Preprocessor()


def _match_state_dict_keys(weights: dict[str, Tensor], stored_keys: list[str], model: nn.Module) -> dict[str, Tensor]:
    """Map `weights` to the keys of `model` by order if layers were renamed.

    The caller verifies the mapping against the stored outputs.
    """
    keys = list(model.state_dict())
    if set(keys) == set(weights) or len(keys) != len(stored_keys):
        return weights
    return {key: weights[stored_key] for key, stored_key in zip(keys, stored_keys, strict=True)}


def detect_stored_model_change(
    argument: tuple[ModelInstanceSpec, ModelStats, Path | None],
    device: torch.device,
    progress_callback: ProgressCallback,
) -> str | None:
    """Describe how a model differs from its stored `ModelStats` and checkpoint, or return None if it is unchanged."""
    instance_spec, stored_stats, checkpoint_path = argument
    with convert_to_worker_error():
        entry = load_model_entry(instance_spec.model)
        changes = (find_model_change(entry, instance_spec, fingerprint) for fingerprint in stored_stats.fingerprints)
        change = next(filter(None, changes), None)
        try:
            if checkpoint_path and not change:
                Predictor.load(checkpoint_path, entry, instance_spec, REFERENCE_MODE, device)
        except ModelChangedError as error:
            return str(error)
        return change
