"""Utilities that write and load datasets in tests."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from bench.config.parsing import parse_options
from bench.data.builtin import locate_dataset_files
from bench.data.loading import load_dataset
from bench.errors import DataUnavailableError
from bench.registry import lookup

CLASSES = ["cat", "dog", "eel"]


def load_test_dataset(path, **options):
    return load_dataset(parse_options(dataset=path, **options), print)


def stack_images(labeled_images):
    """Convert (class name, pixels) pairs to an array of images and an array of class names."""
    class_names, images = zip(*labeled_images, strict=True)
    return np.stack(images), np.array(class_names)


def get_split_contents(dataset):
    return [(dataset.inputs[rows].tobytes(), dataset.targets[rows].tolist()) for rows in dataset.get_split()]


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def write_parquet(path, labeled_images):
    path.parent.mkdir(parents=True, exist_ok=True)
    image_records = [{"bytes": encode_image(Image.fromarray(pixels)), "path": None} for _, pixels in labeled_images]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": CLASSES}}}})}
    pq.write_table(
        pa.table(
            {"img": image_records, "label": [CLASSES.index(name) for name, _ in labeled_images]}, metadata=metadata
        ),
        path,
    )


def require_local_dataset(name, data_dir):
    """Skip the test unless dataset `name` is available locally. Nothing is downloaded."""
    entry = lookup.get_dataset_registry()[name]
    offline_entry = replace(entry, sources=tuple(replace(source, downloads=()) for source in entry.sources))
    try:
        locate_dataset_files(offline_entry, Path(data_dir), print)
    except DataUnavailableError:
        pytest.skip(f"needs a local copy of {name}")
