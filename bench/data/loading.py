"""Loading of the dataset specified by --dataset and --test: a registry entry, tables, images or arrays."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bench.config.options import OPTIONS, Options, PythonObject
from bench.config.specs import compute_digest
from bench.data.builtin import ensure_builtin_cached
from bench.data.cache import compute_file_fingerprint, ensure_cache_entry
from bench.data.dataset import Dataset
from bench.data.images.files import ImageFiles, store_image_files
from bench.data.names import assign_files_to_splits, list_table_files
from bench.errors import BadInputError, make_unknown_name_error
from bench.registry.lookup import get_dataset_registry
from bench.tasks import CLASSIFICATION

LogFunction = Callable[[str], None]
_MAX_INCIDENTAL_IMAGES = 5  # A directory with table files and at most this many image files is a tabular dataset.
_LABEL_TABLE_OPTIONS = ("target", "ignore", "column", "encoding", "decimal", "date_order", "split")


class _CacheBuilder(NamedTuple):
    source: str  # The dataset's identifier in the cache. A new `fingerprint` for it supersedes the old cache entry.
    fingerprint: str
    build: Callable[[Path], None]


def load_dataset(options: Options, log: LogFunction) -> Dataset:
    """Return the dataset specified by `options`, decoding it into the cache if necessary."""
    return Dataset(_ensure_dataset_cached(options, log), options.folds, options.metric)


def _ensure_dataset_cached(options: Options, log: LogFunction) -> Path:
    if options.test and isinstance(options.test, PythonObject) != isinstance(options.dataset, PythonObject):
        raise BadInputError(
            f"dataset and test must have the same form; got dataset={options.dataset} and test={options.test}. Pass "
            "two paths, or two Python objects."
        )
    if isinstance(options.dataset, PythonObject):
        return _ensure_objects_cached(options)
    if entry := get_dataset_registry().get(options.dataset.lower()):
        _check_no_table_options(options, entry.name)
        if options.test:
            raise BadInputError(
                f"--test requires a custom --dataset; got --test {options.test} with the built-in --dataset "
                f"{entry.name}. Omit --test."
            )
        return ensure_builtin_cached(entry, options.resolved_data_dir, options.image_size, log)
    path = _find_existing_path(options.dataset)
    if path is None:
        raise make_unknown_name_error(
            "dataset", options.dataset, get_dataset_registry(), "No file or directory has that name either."
        )
    test_path = _find_existing_path(options.test) if options.test else None
    if options.test and test_path is None:
        raise BadInputError(f"--test {options.test} does not exist. Pass the path of a file or directory.")
    if path.suffix.lower() == ".npz":
        return _ensure_npz_cached(path, test_path, options)
    images = ImageFiles(path)
    if images and not (images.tables and len(images.image_paths) <= _MAX_INCIDENTAL_IMAGES):
        return _ensure_images_cached(images, test_path, options, log)
    return _ensure_tables_cached(path, test_path, options)


def _find_existing_path(path_text: str) -> Path | None:
    """Return `path_text` as an absolute path, or None if it does not exist."""
    path = Path(path_text).expanduser()
    # resolve() would replace the name of a symlink with the name of its target.
    return Path(os.path.abspath(path)) if path.exists() else None  # noqa: PTH100


def _get_table_options(options: Options) -> dict[str, object]:
    """Return the table options whose values differ from the defaults."""
    names = [name for name, option in OPTIONS.items() if option.for_tables] + ["split", "input_shape"]
    return {name: value for name in names if (value := getattr(options, name)) != OPTIONS[name].default}


def _get_read_options(options: Options) -> list[object]:
    """Return all option values that affect how the data is read, for use in the cache key."""
    return [_get_table_options(options), options.image_size]


def _check_no_table_options(options: Options, name: str, allowed: Collection[str] = ()) -> None:
    """Raise BadInputError if a table option not in `allowed` is set for the image dataset `name`."""
    for option, value in _get_table_options(options).items():
        is_valid_for_images = (option, value) in (("task", CLASSIFICATION.name), ("split", "random"))
        if not (is_valid_for_images or option in allowed):
            raise BadInputError(
                f"{OPTIONS[option].flag} applies only to tables; got {value!r} with the image dataset {name}. Omit "
                f"{OPTIONS[option].flag}, or pass a table file as --dataset."
            )


def _check_single_test_split(options: Options, name: str, splits: Collection[str]) -> None:
    if options.test and "test" in splits:
        raise BadInputError(
            f"--test requires a dataset without a test split; got --test {options.test}, but {name} already has a "
            "test split. Omit --test, or pass only the training file as --dataset."
        )


def _ensure_tables_cached(path: Path, test: Path | None, options: Options) -> Path:
    # bench.data.tabular is imported lazily, because it imports pandas, which image datasets do not require.
    from bench.data.tabular.writing import read_split_tables, store_table

    files = assign_files_to_splits(path, list_table_files(path)) if path.is_dir() else {"train": path}
    if "train" not in files:
        raise BadInputError(
            f"{path} contains no images and no training table. Pass a directory with one subdirectory of "
            "images per class, or with train.csv and test.csv."
        )
    _check_single_test_split(options, path.name, files)
    files |= {"test": test} if test else {}
    name = path.name if path.is_dir() else path.stem

    def build(directory: Path) -> None:
        store_table(directory, name, read_split_tables(files, options), options)

    return ensure_cache_entry(
        path,
        compute_file_fingerprint([files["train"]]),
        [*_get_read_options(options), compute_file_fingerprint(files.values())],
        build,
    )


def _ensure_npz_cached(path: Path, test: Path | None, options: Options) -> Path:
    from bench.data.arrays import read_npz

    def build(directory: Path) -> None:
        parts = read_npz(path)
        if "train" not in parts:
            parts = {"train": parts.pop(next(iter(parts))), **parts}
        _check_single_test_split(options, path.name, parts)
        if test:
            parts["test"] = list(read_npz(test).values())[-1]
        if unlabeled_splits := [split for split, arrays in parts.items() if arrays.labels is None]:
            raise BadInputError(
                f"{test if test and unlabeled_splits[0] == 'test' else path} has no labels for the "
                f"{unlabeled_splits[0]} split; expected an array such as y_{unlabeled_splits[0]}. Add that array, or "
                "remove the inputs of the split."
            )
        _create_objects_builder(path.stem, parts, options).build(directory)

    return ensure_cache_entry(
        path,
        compute_file_fingerprint([path]),
        [*_get_read_options(options), compute_file_fingerprint(filter(None, [test]))],
        build,
    )


def _ensure_objects_cached(options: Options) -> Path:
    option_values = {"train": options.dataset, "test": options.test}
    objects_by_split = {
        split: python_object.value
        for split, python_object in option_values.items()
        if isinstance(python_object, PythonObject)
    }
    source, fingerprint, build = _create_objects_builder(None, objects_by_split, options)
    return ensure_cache_entry(f"python:{source}", fingerprint, _get_read_options(options), build)


def _create_objects_builder(name: str | None, objects_by_split: dict[str, Any], options: Options) -> _CacheBuilder:
    """Return the cache builder for the Python objects in `objects_by_split`."""
    from bench.data.arrays import compute_table_digest, to_labeled_data
    from bench.data.images.writing import LabeledImages, store_image_splits
    from bench.data.tabular.writing import store_table

    parts = {split: to_labeled_data(value, options.target) for split, value in objects_by_split.items()}
    name = name or parts["train"].name
    images = {split: part for split, part in parts.items() if isinstance(part, LabeledImages)}
    tables = {split: part for split, part in parts.items() if not isinstance(part, LabeledImages)}
    if images and tables:
        raise BadInputError(
            f"Some splits are images ({', '.join(images)}) and some are tables ({', '.join(tables)}). Pass "
            "all splits in the same form."
        )
    if images:
        _check_no_table_options(options, name, allowed=["target"])
        source = f"{name} {compute_digest(images['train'].encode_labels()[0])}"
        fingerprint = compute_digest([part.compute_fingerprint() for part in images.values()])
        return _CacheBuilder(
            source, fingerprint, lambda directory: store_image_splits(directory, name, images, options.image_size)
        )
    raw_tables = {split: table.to_raw_table() for split, table in tables.items()}
    class_values = tables["train"].class_values
    options = replace(options, target=tables["train"].target)
    source = f"{name} {compute_digest(list(raw_tables['train'].frame.columns))}"
    fingerprint = compute_digest(list(map(compute_table_digest, raw_tables.values())), class_values[:2])
    return _CacheBuilder(
        source, fingerprint, lambda directory: store_table(directory, name, raw_tables, options, class_values)
    )


def _ensure_images_cached(source: ImageFiles, test_path: Path | None, options: Options, log: LogFunction) -> Path:
    allowed = _LABEL_TABLE_OPTIONS if source.tables else ["target"] if source.shards else []
    _check_no_table_options(options, source.path.name, allowed)
    test = ImageFiles(test_path) if test_path else None
    if test is not None and not test:
        raise BadInputError(f"--test {test_path} contains no images, but --dataset {source.path} is an image dataset.")
    try:
        fingerprint = compute_file_fingerprint(source.files)
        read_options = [*_get_read_options(options), compute_file_fingerprint(test.files if test else [])]
    except OSError as error:
        raise BadInputError(f"Cannot read {error.filename}: {error.strerror}. Repair or remove it.") from error
    return ensure_cache_entry(
        source.path,
        fingerprint,
        read_options,
        lambda directory: store_image_files(directory, source, test, options, log),
    )
