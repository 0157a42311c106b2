"""Reading and writing weight files without running code, and loading them into a model."""

import hashlib
import json
import pickle
import re
import reprlib
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from bench.config.specs import WeightsFile
from bench.errors import BadInputError, format_error, format_truncated_list
from bench.storage.checkpoints import CHECKSUM_KEY, SeenSamples, TableEncoding, compute_checksum
from bench.storage.data_info import DataInfo
from bench.storage.run_directory import write_atomically
from bench.storage.serialization import from_dict

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_MAX_LISTED_KEYS = 3
_MAX_SKIPPED_GLOBALS = 64

StateDict = dict[str, Tensor]


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    # Copy the tensors, because safetensors rejects tied and channels-last weights.
    cpu_tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = metadata | {CHECKSUM_KEY: compute_checksum(safetensors.torch.save(cpu_tensors, metadata))}
    write_atomically(path, safetensors.torch.save(cpu_tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safetensors.safe_open(path, "pt") as file:
        # Clone the tensors: the originals keep the file memory-mapped, so Windows could not replace or delete it.
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


class WeightsFileContents(NamedTuple):
    state_dict: StateDict
    metadata: dict[str, Any]  # The entries of the file other than the weights.


class PretrainingMetadata(NamedTuple):
    """Training metadata stored in a run's checkpoint. Earlier formats store only `encoding`."""

    encoding: TableEncoding
    input_shape: list[int]
    target_names: list[str] | None
    seen_samples: SeenSamples | None


def read_pretraining_metadata(path: Path) -> PretrainingMetadata:
    metadata = read_weights(path).metadata
    seen_samples = from_dict(SeenSamples, metadata["seen_samples"]) if "seen_samples" in metadata else None
    return PretrainingMetadata(
        from_dict(TableEncoding, metadata["table"]),
        metadata.get("input_shape", []),
        metadata.get("targets"),
        seen_samples,
    )


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_weights(path: Path) -> WeightsFileContents:
    if not path.is_file():
        raise BadInputError(f"The weights file {path} does not exist. Pass an existing file as --weights.")
    try:
        return _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_state_dict(path)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise BadInputError(
                f"{path} is not in PyTorch's zip format. The legacy format from before PyTorch 1.6 cannot be loaded "
                "without running code. If you trust the file, load it yourself and save it again with torch.save."
            ) from error
        reason = re.search(r"(?:WeightsUnpickler error: |Trying to load)\s*(.*)", str(error))
        raise _create_pickle_error(path, reason[1] if reason else format_error(error)) from error
    except (OSError, EOFError, LookupError, RuntimeError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise BadInputError(
            f"{path} cannot be read as a state dict or as safetensors: {format_error(error)}"
        ) from error


def _read_safetensors(path: Path) -> WeightsFileContents:
    state, metadata = read_tensors(path)
    parsed_metadata = dict(metadata)
    for name, text in parsed_metadata.items():
        with suppress(ValueError):
            parsed_metadata[name] = json.loads(text)
    return WeightsFileContents(state, parsed_metadata)


def _read_state_dict(path: Path) -> WeightsFileContents:
    checkpoint, skipped_globals = _load_tensors(path)
    if isinstance(checkpoint, Mapping):
        for key in _STATE_DICT_KEYS:
            if _is_state_dict(checkpoint.get(key)):
                return WeightsFileContents(dict(checkpoint[key]), dict(checkpoint))
    if skipped_globals and not _is_state_dict(checkpoint):
        raise _create_pickle_error(path, f"it contains {format_truncated_list(skipped_globals, _MAX_LISTED_KEYS)}")
    if not _is_state_dict(checkpoint):
        keys = f" with the keys {reprlib.repr(list(checkpoint))}" if isinstance(checkpoint, Mapping) else ""
        raise BadInputError(
            f"{path} contains no state dict at the top level or under the keys {', '.join(_STATE_DICT_KEYS)}; "
            f"expected a non-empty dict of tensors, got {type(checkpoint).__name__}{keys}."
        )
    return WeightsFileContents(dict(checkpoint), {})


def _load_tensors(path: Path) -> tuple[Any, list[str]]:
    """Return the file's content, and the names of the classes and functions replaced with placeholders."""
    skipped_globals: list[str] = []
    while True:
        try:
            with torch.serialization.safe_globals(
                [(type("Skipped", (_Placeholder,), {}), name) for name in skipped_globals]
            ):
                return torch.load(path, "cpu", weights_only=True), skipped_globals
        except pickle.UnpicklingError as error:
            match = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not match or len(skipped_globals) == _MAX_SKIPPED_GLOBALS:
                raise
            name = match[1] if "." in match[1] else f"builtins.{match[1]}"
            if name in skipped_globals:
                raise
            skipped_globals.append(name)


class _Placeholder:
    """Replaces a pickled non-tensor object, such as a training script's arguments, without executing its code."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _create_pickle_error(path: Path, reason: str) -> BadInputError:
    return BadInputError(
        f"{path} is not a plain state dict ({reason.rstrip('.')}), and unpickling anything else could run code. "
        "Save the weights with torch.save(model.state_dict(), FILE)."
    )


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def load_weights(model: nn.Module, weights_file: WeightsFile, model_name: str) -> list[str]:
    """Load `weights_file` into `model`, and return the keys that were skipped.

    Every key and shape must match, except that a last layer with a different output count is skipped.
    """
    path = Path(weights_file.path)
    if (actual_sha256 := compute_file_sha256(path)) != weights_file.sha256:
        raise BadInputError(
            f"{path} changed during the run: its SHA-256 is {actual_sha256}; expected {weights_file.sha256}."
        )
    model_state = model.state_dict(keep_vars=True)
    state = _remap_key_prefix(read_weights(path).state_dict, model_state)
    # A file may store a tied weight only once.
    loaded_ids = {id(model_state[key]) for key in state.keys() & model_state.keys()}
    missing_keys = [
        key for key, tensor in model_state.items() if id(tensor) not in loaded_ids and "num_batches_tracked" not in key
    ]
    unexpected_keys = [key for key in state if key not in model_state]
    mismatched_keys = [key for key in model_state if key in state and state[key].shape != model_state[key].shape]
    matrix_keys = [key for key, weight in model.named_parameters() if weight.ndim > 1]
    last_layer = matrix_keys[-1].rpartition(".")[0] if matrix_keys else None
    head_keys = [
        key
        for key in mismatched_keys
        if key.rpartition(".")[0] == last_layer and state[key].shape[1:] == model_state[key].shape[1:]
    ]
    keys_by_error = {
        "missing keys": missing_keys,
        "unexpected keys": unexpected_keys,
        "shape mismatch for": [
            f"{key} (got {tuple(state[key].shape)}, expected {tuple(model_state[key].shape)})"
            for key in mismatched_keys
            if key not in head_keys
        ],
    }
    if reasons := [
        f"{error_label} {format_truncated_list(keys, _MAX_LISTED_KEYS)}"
        for error_label, keys in keys_by_error.items()
        if keys
    ]:
        raise BadInputError(f"{path} does not match {model_name}: {'; '.join(reasons)}.")
    model.load_state_dict({key: tensor for key, tensor in state.items() if key not in head_keys}, strict=False)
    return head_keys


def _remap_key_prefix(state: StateDict, model_state: StateDict) -> StateDict:
    """Replace the common key prefix of `state`, such as `module.` or `_orig_mod.`, with that of `model_state`."""
    if state.keys() & model_state.keys():
        return state
    stored_prefix, model_prefix = _find_common_key_prefix(state), _find_common_key_prefix(model_state)
    return {model_prefix + key.removeprefix(stored_prefix): tensor for key, tensor in state.items()}


def _find_common_key_prefix(state: StateDict) -> str:
    *modules, _ = next(iter(state), "").split(".")
    prefix = ""
    for module in modules:
        if not all(key.startswith(f"{prefix}{module}.") for key in state):
            break
        prefix += f"{module}."
    return prefix


def get_target_names(data_info: DataInfo) -> list[str]:
    """Return the class names, or the name of the regression target."""
    return data_info.classes or [f"log {data_info.target}" if data_info.log_target else str(data_info.target)]
