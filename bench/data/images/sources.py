"""The formats in which image datasets are published: CIFAR archives, IDX files and Hugging Face Parquet."""

import functools
import gzip
import hashlib
import itertools
import json
import os
import pickle
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.data.names import SPLIT_ALIASES
from bench.errors import BadInputError, format_truncated_list
from bench.registry.entries import Download, Images, Source

_CORRUPT_FILE_ERRORS = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError)

_SHARD_NAME_PATTERN = re.compile(r"(.+)-(\d+)-of-(\d+)")


def cifar_sources(
    download: Download, folder: str, md5: Mapping[str, str], label: str, superlabel: str | None = None
) -> tuple[Source, Source]:
    """Create the sources of a dataset in CIFAR's Python format.

    Args:
        download: The .tar.gz archive.
        folder: The directory that the archive extracts to.
        md5: The MD5 checksum of each file in the archive, by file name. A file is unpickled only if it matches.
        label: The singular name of the label key, such as "fine_label".
        superlabel: The singular name of the superclass key, if the dataset has superclasses.

    Returns:
        The source for the extracted files, and the source for the archive.
    """

    def read_images(paths: list[Path]) -> Images:
        files = _read_cifar_files(paths, list(md5))
        for name, checksum in md5.items():
            # Unpickling can execute code, so load only files that match the published checksum.
            actual_checksum = hashlib.md5(files.get(name, b""), usedforsecurity=False).hexdigest()
            if actual_checksum != checksum:
                reason = (
                    f"does not have the MD5 checksum {checksum}; got {actual_checksum}"
                    if name in files
                    else f"is missing; expected a file with the MD5 checksum {checksum}"
                )
                raise BadInputError(f"{paths[0]}: {name} {reason}. Replace that copy.")
        batches = {name: pickle.loads(files[name], encoding="latin1") for name in md5}
        metadata = batches.pop(next(name for name in md5 if "meta" in name))

        def collect_values(key: str) -> list[int]:
            return [value for batch in batches.values() for value in batch[key]]

        labels = collect_values(f"{label}s")
        classes = metadata[f"{label}_names"]
        superclasses = {}
        if superlabel:
            names = metadata[f"{superlabel}_names"]
            pairs = zip(labels, collect_values(f"{superlabel}s"), strict=True)
            superclasses = {classes[class_index]: names[superclass_index] for class_index, superclass_index in pairs}
        arrays = [batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) for batch in batches.values()]
        splits = []
        for name, batch in batches.items():
            splits += ["test" if "test" in name else "train"] * len(batch["data"])
        return Images(itertools.chain(*arrays), labels, splits, classes, superclasses)

    unpacked = Source(tuple(f"{folder}/{name}" for name in md5), read_images)
    packed = Source((download.name,), read_images, (download,))
    return unpacked, packed


def _read_cifar_files(paths: list[Path], names: list[str]) -> dict[str, bytes]:
    try:
        if not paths[0].name.endswith(".tar.gz"):
            return {path.name: path.read_bytes() for path in paths}
        with tarfile.open(paths[0], "r|gz") as archive:
            matching_members = (member for member in archive if Path(member.name).name in names)
            return {
                Path(member.name).name: file.read()
                for member in matching_members
                if (file := archive.extractfile(member))
            }
    except _CORRUPT_FILE_ERRORS as error:
        raise BadInputError(f"{paths[0]} is corrupt ({error}). Replace it with a valid copy.") from error


def idx_sources(base_url: str, md5: Mapping[str, str], classes: Sequence[str]) -> tuple[Source, Source]:
    """Create the sources of a dataset in MNIST's IDX format.

    Args:
        base_url: The URL of the directory that contains the gzipped files.
        md5: The MD5 checksums of four files, by file name, in this order: training images, training labels, test
            images, test labels.
        classes: The class names, in the order of the labels.

    Returns:
        The source for the extracted files, and the source for the gzipped files.
    """

    def read_images(paths: list[Path]) -> Images:
        train, train_labels, test, test_labels = map(_read_idx, paths)
        if (len(train), len(test)) != (len(train_labels), len(test_labels)):
            raise BadInputError(
                f"{paths[0].parent}: the training and test image counts ({len(train)}, {len(test)}) differ from the "
                f"label counts ({len(train_labels)}, {len(test_labels)}); expected 1 label per image. Replace that "
                "copy."
            )
        splits = ["train"] * len(train) + ["test"] * len(test)
        return Images([*train, *test], np.concatenate([train_labels, test_labels]), splits, classes)

    downloads = tuple(Download(f"{base_url}/{name}", f"md5:{checksum}") for name, checksum in md5.items())
    unpacked = Source(tuple(name.removesuffix(".gz") for name in md5), read_images)
    packed = Source(tuple(md5), read_images, downloads)
    return unpacked, packed


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (*_CORRUPT_FILE_ERRORS, IndexError) as error:
        raise BadInputError(f"{path} is corrupt or is not an IDX file ({error}). Replace it.") from error


def hub_source(
    repository: str, revision: str, folder: str, sha256: Mapping[str, str], label: str, superlabel: str | None = None
) -> Source:
    """Create the source of a Parquet image dataset on the Hugging Face Hub.

    Args:
        repository: The ID of the dataset repository, as OWNER/NAME.
        revision: The commit that the download is pinned to.
        folder: The directory of the Parquet files in the repository.
        sha256: The SHA-256 checksum of each split's file, by split name.
        label: The name of the label column.
        superlabel: The name of the superclass column, if the dataset has superclasses.

    Returns:
        The source. It downloads from the endpoint in the HF_ENDPOINT environment variable, if that is set.
    """
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    base_url = f"{endpoint}/datasets/{repository}/resolve/{revision}/{folder}"
    downloads = [
        Download(f"{base_url}/{split}-00000-of-00001.parquet", f"sha256:{checksum}")
        for split, checksum in sha256.items()
    ]
    return Source(
        patterns=tuple(f"{split}*.parquet" for split in sha256),
        read=functools.partial(read_parquet_images, label=label, superlabel=superlabel),
        downloads=tuple(downloads),
    )


def find_image_shards(path: Path) -> list[Path]:
    """Return the Parquet image files at `path`: the file itself, or those in the directory and its direct children."""
    candidates = [path] if path.is_file() else sorted([*path.glob("*.parquet"), *path.glob("[!._]*/*.parquet")])
    shards = [file for file in candidates if file.suffix.lower() == ".parquet" and not file.name.startswith(".")]
    return shards if shards and find_image_column(shards[0]) else []


def find_image_column(path: Path) -> str | None:
    for column in _open_parquet(path).schema_arrow:
        if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
            return str(column.name)
    return None


def read_parquet_images(paths: list[Path], label: str | None = None, superlabel: str | None = None) -> Images:
    _check_shards_complete(paths)
    label = label or _find_parquet_label_column(paths[0])
    labels, classes = _read_parquet_labels(paths, label)
    superclasses = {}
    if superlabel and superlabel in _open_parquet(paths[0]).schema_arrow.names:
        superclass_labels, superclass_names = _read_parquet_labels(paths, superlabel)
        superclasses = {
            classes[class_index]: superclass_names[superclass_index]
            for class_index, superclass_index in zip(labels, superclass_labels, strict=True)
        }
    splits = []
    for path in paths:
        splits += [_infer_shard_split(path)] * count_parquet_rows(path)
    # Without a training file, use all rows for training, regardless of the file name.
    if "train" not in splits:
        splits = ["train"] * len(splits)
    return Images(iter_encoded_images(paths), labels, splits, classes, superclasses)


def iter_encoded_images(paths: Sequence[Path]) -> Iterator[bytes]:
    for path in paths:
        if (column := find_image_column(path)) is None:
            column_names = format_truncated_list(_open_parquet(path).schema_arrow.names, 40)
            raise BadInputError(
                f"{path} has no image column; expected a struct column with a 'bytes' field, got the columns "
                f"{column_names}. For a table, add --target COLUMN."
            )
        try:
            for batch in _open_parquet(path).iter_batches(1000, columns=[column]):
                yield from (encoded or b"" for encoded in batch[column].field("bytes").to_pylist())
        except (OSError, pa.ArrowException) as error:
            raise _make_corrupt_parquet_error(path, error) from error


def count_parquet_rows(path: Path) -> int:
    return int(_open_parquet(path).metadata.num_rows)


def _open_parquet(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, buffer_size=1 << 20)
    except (OSError, pa.ArrowException) as error:
        raise _make_corrupt_parquet_error(path, error) from error


def _make_corrupt_parquet_error(path: Path, error: Exception) -> BadInputError:
    return BadInputError(f"{path} is corrupt or is not Parquet ({error}). Replace it with a valid copy.")


def _infer_shard_split(path: Path) -> str:
    tokens = [*re.split(r"[^a-z]+", path.stem.lower()), path.parent.name.lower()]
    return next((SPLIT_ALIASES[word] for word in tokens if word in SPLIT_ALIASES), "train")


def _check_shards_complete(paths: list[Path]) -> None:
    shards = [(path, match) for path in paths if (match := _SHARD_NAME_PATTERN.match(path.stem))]
    for path, match in shards:
        shard_count = sum(other[1] == match[1] and other[3] == match[3] for _, other in shards)
        if shard_count < int(match[3]):
            raise BadInputError(
                f"{path} is one of {int(match[3])} shards, but only {shard_count} were found. Add the missing shards."
            )


def _find_parquet_label_column(path: Path) -> str:
    names = _open_parquet(path).schema_arrow.names
    if find_image_column(path) is None:
        raise BadInputError(
            f"{path} is a table: specify the column to predict with --target ({', '.join(names[:40])})."
        )
    for name in ("label", "labels", "fine_label", "class"):
        if name in names:
            return name
    raise BadInputError(
        f"{path} has no column named label, labels, fine_label or class. Pass one of "
        f"{format_truncated_list(names, 40)} as --target."
    )


def _read_parquet_labels(paths: list[Path], column: str) -> tuple[np.ndarray, list[str]]:
    """Return the class index of each row, and the class names."""
    values = []
    for path in paths:
        labels, names = _read_shard_labels(path, column)
        values += labels
    distinct_labels = set(values)
    classes = [name for name in names if name in distinct_labels]
    classes += sorted(distinct_labels - set(classes))
    class_to_index = {name: class_index for class_index, name in enumerate(classes)}
    return np.array([class_to_index[value] for value in values], np.int64), list(map(str, classes))


def _read_shard_labels(path: Path, column: str) -> tuple[list[Any], list[str]]:
    """Return the label of each row, and the class names in the file's metadata, if any."""
    file = _open_parquet(path)
    if column not in file.schema_arrow.names:
        raise BadInputError(f"{path} has no column {column!r}; it has {', '.join(file.schema_arrow.names)}.")
    try:
        raw_labels = file.read([column])[column].to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise _make_corrupt_parquet_error(path, error) from error
    metadata = file.schema_arrow.metadata or {}
    hub_metadata = json.loads(metadata.get(b"huggingface", b"{}"))
    names = hub_metadata.get("info", {}).get("features", {}).get(column, {}).get("names") or []
    for row_number, raw_label in enumerate(raw_labels, 1):
        if raw_label is None or (names and raw_label not in range(len(names))):
            expected = f"a class index from 0 to {len(names) - 1}" if names else "a non-null label"
            raise BadInputError(
                f"{path}: row {row_number} has no valid {column}: expected {expected}; got {raw_label!r:.200}. Remove "
                "unlabeled rows or files."
            )
    return ([names[raw_label] for raw_label in raw_labels] if names else raw_labels), names
