"""In-memory data (a DataFrame, a pair of arrays or a torch Dataset) and NumPy archives."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from bench.config.specs import compute_digest
from bench.data.images.pixels import is_image, to_image_items
from bench.data.images.writing import LabeledImages
from bench.data.names import SPLIT_ALIASES, infer_split_name, tokenize_name
from bench.data.tabular.readers import RawTable, convert_frame_to_raw_table
from bench.device import CPU, get_free_memory
from bench.errors import BadInputError, format_truncated_list

_SUPPORTED_DATASET_TYPES = "a DataFrame, a pair (inputs, targets) of arrays, or a torch Dataset of such pairs"

_ROLE_BY_ARRAY_NAME = {
    **dict.fromkeys(("x", "image", "images", "imgs", "data", "inputs", "features"), "inputs"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
}
_ROLE_BY_POSITIONAL_NAME = {"arr_0": "inputs", "arr_1": "labels"}


class LabeledTable(NamedTuple):
    name: str
    frame: pd.DataFrame
    target: str | None

    @property
    def class_values(self) -> list[float]:
        """The distinct values of a numeric or boolean target, or an empty list for any other target."""
        targets = self.frame.rename(columns=str).get(self.target)
        return [] if targets is None or np.asarray(targets).dtype.kind not in "biuf" else np.unique(targets).tolist()

    def to_raw_table(self) -> RawTable:
        return convert_frame_to_raw_table(self.frame, Path(self.name))


def to_labeled_data(data: Any, target: str | None) -> LabeledTable | LabeledImages:
    """Convert `data` to a labeled table or to labeled images. `target` is the name of the target column or key."""
    if isinstance(data, pd.DataFrame):
        return LabeledTable("DataFrame", data, target)
    if isinstance(data, tuple | list) and len(data) == 2:
        name, inputs, labels = "arrays", to_numpy(data[0]), to_numpy(data[1])
    elif is_torch_dataset(data) or (isinstance(data, list) and data and isinstance(data[0], tuple)):
        name = type(data).__name__
        inputs, labels = collect_inputs_and_targets(data, target)
    else:
        raise BadInputError(
            f"Unsupported dataset type {type(data).__name__}. Pass a name, a path, {_SUPPORTED_DATASET_TYPES}."
        )
    label_name = target or getattr(labels, "name", None) or "target"
    labels = _normalize_labels(labels, inputs)
    if not isinstance(inputs, pd.DataFrame) and is_image(next(iter(inputs))):
        return LabeledImages(name, to_image_items(inputs), labels, _get_class_names(data))
    frame = to_dataframe(inputs)
    if str(label_name) in frame:
        raise BadInputError(
            f"The inputs have a column {label_name!r}, which is also the name of the target; expected feature columns "
            f"only. Drop {label_name!r} from the inputs."
        )
    return LabeledTable(name, frame.assign(**{str(label_name): labels}), str(label_name))


def to_numpy(value: Any) -> Any:
    """Convert a tensor or a sparse matrix to a NumPy array, and return any other `value` unchanged."""
    if scipy.sparse.issparse(value):
        return value.toarray()
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def is_torch_dataset(value: object) -> bool:
    return isinstance(value, torch.utils.data.Dataset)


def collect_inputs_and_targets(dataset: Any, target: str | None = None) -> tuple[list[Any], list[Any]]:
    """Return the inputs and the targets of `dataset`, with None for a missing target.

    Each sample is read once, so a random transform is applied only once.
    """
    is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
    samples: Iterable[Any] = dataset if is_iterable else map(dataset.__getitem__, range(len(dataset)))
    inputs: list[np.ndarray] = []
    labels = []
    for sample in samples:
        if isinstance(sample, Mapping):
            label = sample.get(target or "label")
            elements = [*(value for name, value in sample.items() if name != (target or "label")), label]
        else:
            elements = list(sample) if isinstance(sample, tuple | list) else [sample]
        if len(elements) > 2:
            raise BadInputError(
                f"Sample {len(inputs)} of the dataset has {len(elements)} elements; expected at most 2, an input and "
                "a target."
            )
        inputs.append(to_numpy(elements[0]))
        if len(inputs) == 1 and not is_iterable:
            hint = "Reduce the sample size in its transform, or pass the path of its files."
            check_free_memory("The Dataset", len(dataset) * np.asarray(inputs[0]).nbytes, hint)
        labels.append(to_numpy(elements[1]) if len(elements) == 2 else None)
    return inputs, labels


def check_free_memory(name: str, required_bytes: int, hint: str) -> None:
    """Raise BadInputError if `required_bytes` exceeds half of the free host memory."""
    free_bytes = get_free_memory(CPU)
    if required_bytes > free_bytes / 2:
        raise BadInputError(
            f"{name} requires about {required_bytes / 1e9:,.1f} GB, over half of the free memory; the limit is "
            f"{free_bytes / 2e9:,.1f} GB. {hint}"
        )


def _normalize_labels(labels: Any, inputs: Any) -> np.ndarray:
    """Return `labels` as a 1-D array with one target per input. Raise BadInputError if that is not possible."""
    values = np.asarray(labels)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():  # `values` is one-hot.
        values = values.argmax(1)
    if values.shape != (len(inputs),) or not len(values):
        expected = f"shape {(len(inputs),)}" if len(inputs) else "at least 1 input"
        raise BadInputError(
            f"There are {len(inputs):,} inputs, but targets of shape {values.shape}; expected {expected}. Pass one "
            "target per input."
        )
    if missing_indices := np.flatnonzero(pd.isna(values)).tolist():
        raise BadInputError(
            f"Sample {missing_indices[0]} has no target (got {values[missing_indices[0]]}); expected a target for "
            f"each of the {len(values):,} samples. Add the missing targets, or remove those samples."
        )
    return values


def _get_class_names(dataset: Any) -> Sequence[str]:
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    return [] if getattr(dataset, "target_transform", None) else list(map(str, getattr(dataset, "classes", [])))


def to_dataframe(inputs: Any) -> pd.DataFrame:
    """Convert `inputs` to a DataFrame. The columns of an array are named x0, x1 and so on."""
    if isinstance(inputs, pd.DataFrame):
        return inputs
    values = np.asarray(inputs)
    if values.ndim not in (1, 2):
        raise BadInputError(
            f"The inputs have the shape {values.shape}; expected (samples,) or (samples, features). Pass rows of "
            "features, or images."
        )
    return pd.DataFrame(values).infer_objects().add_prefix("x")


def compute_table_digest(raw_table: RawTable) -> str:
    content = pd.util.hash_pandas_object(raw_table.frame, index=False).to_numpy()
    return compute_digest(
        hashlib.sha256(content).hexdigest(), list(raw_table.frame.columns), sorted(raw_table.categorical_columns)
    )


class SplitArrays(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray | None = None


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def read_npz(path: Path) -> dict[str, SplitArrays]:
    """Return the arrays in `path` by split name, in the order train, val, test."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_free_memory(
                str(path), sum(member.file_size for member in archive.infolist()), "Use a sample, or image files."
            )
        with np.load(path, allow_pickle=False) as arrays:
            names = _group_array_names_by_split(path, arrays.files)
            return {
                split: SplitArrays(**{role: arrays[name] for role, name in roles.items()})
                for split, roles in names.items()
            }
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInputError(f"Cannot read {path}: {error}. Expected numeric arrays saved by numpy.savez.") from error


def _group_array_names_by_split(path: Path, names: list[str]) -> dict[str, dict[str, str]]:
    """Map each split to the names of its input and label arrays."""
    names_by_split: dict[str, dict[str, str]] = {"train": {}, "val": {}, "test": {}}
    for name in names:
        base_name = "".join(word for word in tokenize_name(name) if word not in SPLIT_ALIASES)
        role = _ROLE_BY_POSITIONAL_NAME.get(name) or _ROLE_BY_ARRAY_NAME.get(base_name)
        if role and names_by_split[infer_split_name(name) or "train"].setdefault(role, name) != name:
            split = infer_split_name(name) or "train"
            raise BadInputError(
                f"{path} has several arrays of {role} for the {split} split: {names_by_split[split][role]!r} and "
                f"{name!r}; expected one. Remove the other array."
            )
    names_by_split = {split: roles for split, roles in names_by_split.items() if roles}
    if not names_by_split or not all("inputs" in roles for roles in names_by_split.values()):
        raise BadInputError(
            f"{path} contains the arrays [{format_truncated_list(names, 20)}]; expected an input array for each "
            "split. Name the arrays images and labels, or x_train, y_train, x_test and y_test."
        )
    return names_by_split
