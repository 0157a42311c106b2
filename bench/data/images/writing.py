"""Writing labeled images, from files or from memory, to a cache entry."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.config.specs import compute_digest
from bench.data.cache import compute_file_fingerprint
from bench.data.dataset import (
    INPUTS_FILENAME,
    hash_samples,
    iter_chunks,
    open_pixel_file,
    validate_class_count,
    write_dataset_metadata,
    write_pixels,
)
from bench.data.images.decoding import decode_images
from bench.data.images.pixels import (
    UINT8_RANGE,
    UNIT_RANGE,
    ImageItem,
    convert_to_uint8,
    format_pixel_range,
    infer_image_size,
    infer_pixel_range,
)
from bench.data.splits import encode_split_names
from bench.errors import BadInputError, format_truncated_list
from bench.registry.entries import Images
from bench.storage.data_info import DataInfo, DatasetType
from bench.tasks import CLASSIFICATION

SIZE_SAMPLE_COUNT = 200  # The number of images sampled to infer the image size.


def store_images(
    directory: Path, images: Images, size: tuple[int, int], info: DataInfo, groups: np.ndarray | None = None
) -> None:
    """Decode `images` at `size` into the cache entry `directory`. `groups` is passed to `write_dataset_metadata`."""
    classes = list(images.classes)
    image_count = len(images.labels)
    validate_class_count(info.name, classes, "Use a separate directory or label for each class.")
    keys = []
    is_grayscale = True
    chunks = decode_images(images.items, image_count, size, info.name, info.white)
    with closing(chunks), open_pixel_file(directory / INPUTS_FILENAME, (image_count, *size, 3)) as file:
        for pixels in chunks:
            file.write(pixels.data)
            keys.append(hash_samples(pixels))
            is_grayscale = is_grayscale and bool((pixels == pixels[..., :1]).all())
    if is_grayscale:
        _convert_file_to_grayscale(directory / INPUTS_FILENAME)
    info = replace(
        info,
        input_shape=[1 if is_grayscale else 3, *size],
        outputs=len(classes),
        classes=classes,
        superclasses=dict(images.superclasses),
    )
    labels = np.asarray(images.labels, np.int64)
    write_dataset_metadata(directory, info, labels, np.concatenate(keys), encode_split_names(images.splits), groups)


def _convert_file_to_grayscale(path: Path) -> None:
    rgb_pixels = np.load(path, mmap_mode="r")
    grayscale_path = path.with_name("grey.npy")
    write_pixels(grayscale_path, (*rgb_pixels.shape[:3], 1), (images[..., :1] for images in iter_chunks(rgb_pixels)))
    del rgb_pixels  # Windows cannot replace a memory-mapped file.
    grayscale_path.replace(path)


class LabeledImages(NamedTuple):
    name: str
    items: list[ImageItem]
    labels: np.ndarray
    class_names: Sequence[str]  # The class name of each integer label; empty if the dataset has no class names.

    def compute_fingerprint(self) -> str:
        hasher = hashlib.sha256()
        for item in self.items:
            if isinstance(item, np.ndarray):
                hasher.update(f"{item.shape}{item.dtype}".encode() + item.tobytes())
            elif isinstance(item, Path) and not item.is_file():
                raise BadInputError(f"The image {item} {'is not a file' if item.exists() else 'does not exist'}.")
            else:
                hasher.update(item if isinstance(item, bytes) else compute_file_fingerprint([item]).encode())
        return compute_digest(hasher.hexdigest(), self.labels.tolist(), self.class_names)

    def encode_labels(self) -> tuple[list[str], np.ndarray, list[float]]:
        """Return the class names, the class index of each image, and the class values if they are numeric."""
        values, labels = np.unique(self.labels, return_inverse=True)
        if values.dtype.kind == "f" and (values % 1).any():
            raise BadInputError(
                f"The targets of {self.name} are not integers: got {values[values % 1 != 0][0]}; expected integer or "
                "string class labels, because images support only classification."
            )
        if values.dtype.kind in "iu" and values[0] >= 0 and values[-1] < len(self.class_names):
            return [self.class_names[value] for value in values], labels, []
        return list(map(str, values)), labels, values.tolist() if values.dtype.kind in "biuf" else []


def store_image_splits(
    directory: Path, name: str, images_by_split: dict[str, LabeledImages], image_size: int | None
) -> None:
    """Write `images_by_split`, which is keyed by split name, to the cache entry `directory`."""
    classes, _, class_values = images_by_split["train"].encode_labels()
    labels = []
    for split, split_images in images_by_split.items():
        split_classes, class_indices, _ = split_images.encode_labels()
        labels.append(np.array(map_class_indices(classes, split_classes, f"The {split} split"))[class_indices])
    splits = [split for split, split_images in images_by_split.items() for _ in split_images.items]
    images = Images(
        [item for split_images in images_by_split.values() for item in split_images.items],
        np.concatenate(labels),
        splits,
        classes,
    )
    info = DataInfo(name, DatasetType.IMAGES, CLASSIFICATION, [], 0, class_values=class_values)
    store_image_arrays(directory, images, image_size, info)


def map_class_indices(classes: Sequence[str], names: Sequence[str], source_name: str) -> list[int]:
    """Return the index in `classes` of each of `names`. `source_name` identifies the data in the error message."""
    class_to_index = {name: class_index for class_index, name in enumerate(classes)}
    if unknown_classes := sorted(set(names) - class_to_index.keys()):
        raise BadInputError(
            f"{source_name} has classes that are not in the training images: "
            f"{format_truncated_list(unknown_classes, 10)}. Expected one of {format_truncated_list(classes, 10)}."
        )
    return [class_to_index[name] for name in names]


def store_image_arrays(
    directory: Path, images: Images, image_size: int | None, info: DataInfo, groups: np.ndarray | None = None
) -> None:
    items = list(images.items)
    pixel_range = infer_pixel_range(items)
    notes = []
    if pixel_range not in (None, UNIT_RANGE, UINT8_RANGE):
        notes.append(f"The values from {format_pixel_range(pixel_range)} were quantized to 256 levels.")
    sample = items[:: max(len(items) // SIZE_SAMPLE_COUNT, 1)]
    size = (image_size, image_size) if image_size else infer_image_size(convert_to_uint8(sample, pixel_range))
    info = replace(info, notes=[*info.notes, *notes], value_range=pixel_range)
    store_images(directory, replace(images, items=convert_to_uint8(items, pixel_range)), size, info, groups)
