"""User-provided image files, labeled by directory name, by a label table, or by a Parquet column."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bench.config.options import Options
from bench.config.specs import SplitRule
from bench.data.images.directories import (
    ImageAssignment,
    assign_splits_and_labels,
    find_hidden_class_directories,
    is_generic_directory_name,
    iter_image_files,
)
from bench.data.images.pixels import ImageItem, detect_white_level, infer_image_size
from bench.data.images.sources import find_image_shards, iter_encoded_images, read_parquet_images
from bench.data.images.writing import SIZE_SAMPLE_COUNT, map_class_indices, store_images
from bench.data.names import infer_split_name, list_table_files
from bench.errors import BadInputError, format_truncated_list
from bench.registry.entries import Images
from bench.storage.data_info import DataInfo, DatasetType
from bench.tasks import CLASSIFICATION

if TYPE_CHECKING:
    from bench.data.images.label_tables import LabelTable

# Tiny ImageNet's format: each line has a file name and its class, separated by tabs.
_ANNOTATION_FILE_PATTERN = "*_annotations.txt"


class ImageReadResult(NamedTuple):
    images: Images
    info: DataInfo
    groups: np.ndarray | None = None


class ImageFiles:
    """The image, label table and annotation files at a path.

    The constructor only lists the files, which is fast. `read_labeled_images` is needed only on a cache miss.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.stem if path.is_file() else path.name
        self.shards = find_image_shards(path)
        self.image_paths = [] if self.shards or path.is_file() else list(iter_image_files(path))
        directories = _list_table_directories(path) if self.image_paths else []
        self.tables = [table for directory in directories for table in list_table_files(directory)]
        self.annotations = [
            file for directory in directories for file in sorted(directory.glob(_ANNOTATION_FILE_PATTERN))
        ]

    def __bool__(self) -> bool:
        return bool(self.shards or self.image_paths)

    @property
    def files(self) -> list[Path | str]:
        return [*self.shards, *self.image_paths, *self.tables, *self.annotations]

    def iter_images(self) -> Iterable[ImageItem]:
        return iter_encoded_images(self.shards) if self.shards else map(Path, self.image_paths)

    def read_labeled_images(self, options: Options) -> ImageReadResult:
        info = DataInfo(self.name, DatasetType.IMAGES, CLASSIFICATION, input_shape=[], outputs=0)
        if self.shards:
            return ImageReadResult(read_parquet_images(self.shards, options.target), info)
        assignments = self._apply_annotations(assign_splits_and_labels(self.path, self.image_paths))
        classes = {assignment.label or "" for assignment in assignments.values() if assignment.split == "train"}
        has_class_directories = len(classes) > 1 and all(
            name and not is_generic_directory_name(name) for name in classes
        )
        prefer_table = bool(options.target or _has_split_column(options) or not has_class_directories)
        needs_table = prefer_table or not all(assignment.label for assignment in assignments.values())
        table = self._read_label_table(assignments, options) if needs_table else None
        groups = None
        if table and prefer_table:
            assignments = table.assignments | {
                path: ImageAssignment("test", None) for path in assignments if path not in table.assignments
            }
            info = replace(info, target=table.target, split=table.holdout.rule, caveats=table.holdout.caveats)
            groups = table.holdout.groups
        elif table:
            assignments |= {
                path: assignment for path, assignment in table.assignments.items() if not assignments[path].label
            }
        elif options.target:
            raise BadInputError(
                f"--target {options.target!r} requires a table with that column and a column of image file names; "
                f"none of the {len(self.tables)} tables in {self.path} has both. Add the table, or omit --target."
            )
        notes = [*(table.notes if table else []), *self._describe_skipped_images(assignments)]
        return ImageReadResult(self._build_images(assignments), replace(info, notes=notes), groups)

    def _read_label_table(self, assignments: dict[str, ImageAssignment], options: Options) -> "LabelTable | None":
        if not self.tables:
            return None
        from bench.data.images.label_tables import read_label_table  # A lazy import, because it loads pandas.

        return read_label_table(self.path, self.tables, assignments, options)

    def _apply_annotations(self, assignments: dict[str, ImageAssignment]) -> dict[str, ImageAssignment]:
        """Fill in the missing labels in `assignments` from the annotation files."""
        for file in self.annotations:
            lines = (line.split("\t") for line in file.read_text("utf-8", "replace").splitlines())
            labels = {fields[0]: fields[1] for fields in lines if len(fields) > 1}
            for path, assignment in assignments.items():
                if not assignment.label and path.startswith(f"{file.parent}{os.sep}"):
                    assignments[path] = assignment._replace(label=labels.get(path.rpartition(os.sep)[2]))
        return assignments

    def _build_images(self, assignments: dict[str, ImageAssignment]) -> Images:
        train_labels = {
            path: assignment.label for path, assignment in assignments.items() if assignment.split == "train"
        }
        if all(label is None or is_generic_directory_name(label) for label in train_labels.values()):
            raise BadInputError(
                f"The images in {self.path} have no labels. Put each class in its own subdirectory, or add a "
                "table with the columns file and label."
            )
        if unlabeled_path := next((path for path, label in train_labels.items() if label is None), None):
            raise BadInputError(
                f"{unlabeled_path} is not in a class directory, so it has no label. Move it into one, or remove it."
            )
        class_to_index = {
            name: class_index for class_index, name in enumerate(sorted(set(map(str, train_labels.values()))))
        }
        labeled_images = {
            path: (assignment.split, assignment.label) for path, assignment in assignments.items() if assignment.label
        }
        if unknown_classes := sorted(
            {f"{split}/{name}" for split, name in labeled_images.values() if name not in class_to_index}
        ):
            raise BadInputError(
                f"{self.path}: {format_truncated_list(unknown_classes, 10)} has no class directory of that name "
                f"in train/; expected one of {format_truncated_list(list(class_to_index), 10)}."
            )
        splits, labels = zip(*labeled_images.values(), strict=True)
        return Images(
            map(Path, labeled_images), [class_to_index[name] for name in labels], splits, list(class_to_index)
        )

    def _describe_skipped_images(self, assignments: dict[str, ImageAssignment]) -> list[str]:
        counts = Counter(
            Path(path).parent.relative_to(self.path) for path, assignment in assignments.items() if not assignment.label
        )
        notes = []
        if counts:
            directories = format_truncated_list([f"{directory.as_posix()}/" for directory in counts], 5)
            notes.append(f"{counts.total():,} images have no label and were skipped, in {directories}.")
        if hidden_directories := [
            directory.relative_to(self.path).as_posix()
            for directory in find_hidden_class_directories(self.path, self.image_paths)
        ]:
            notes.append(
                f"Hidden image directories were skipped: {format_truncated_list(hidden_directories, 5)}. Rename "
                "any that is a class."
            )
        return notes


def _list_table_directories(root: Path) -> list[Path]:
    """Return the directories to search for label tables: `root` and its split directories.

    Wrapper directories that contain only one subdirectory are skipped first.
    """
    while len(children := list(root.glob("[!._]*"))) == 1 and children[0].is_dir() and not children[0].is_symlink():
        root = children[0]
    return [root, *sorted(directory for directory in root.glob("*/") if infer_split_name(directory.name))]


def _has_split_column(options: Options) -> bool:
    """Return whether --split specifies a time or group column."""
    return bool(options.split and not SplitRule.parse(options.split).is_random)


def store_image_files(
    directory: Path, source: ImageFiles, test: ImageFiles | None, options: Options, log: Callable[[str], None]
) -> None:
    """Decode the images of `source`, and those of `test` as the test split, into the cache entry `directory`."""
    images, info, groups = source.read_labeled_images(options)
    if _has_split_column(options) and info.split.is_random:
        raise BadInputError(
            f"--split {options.split} requires a table with that column and a column of image file names; found no "
            f"such table in {source.path}. Add the table, or omit --split."
        )
    if test:
        if groups is not None and options.split:
            raise BadInputError(
                f"--split and --test cannot be combined for images; got --split {options.split} and --test "
                f"{test.path}. Omit --test, and list the test images in a table."
            )
        images = _append_test_images(
            images, test.read_labeled_images(replace(options, split=None)).images, source, test
        )
        info, groups = replace(info, split=SplitRule()), None
    image_count = len(images.labels)
    log(f"Decoding {image_count:,} images into the cache")

    def sample_images() -> Iterable[ImageItem]:
        return itertools.islice(source.iter_images(), 0, None, max(image_count // SIZE_SAMPLE_COUNT, 1))

    size = (options.image_size, options.image_size) if options.image_size else infer_image_size(sample_images())
    white = detect_white_level(
        sample_images(), itertools.chain(source.iter_images(), test.iter_images() if test else ())
    )
    if white and white < 65_535:
        info = replace(
            info, notes=[*info.notes, f"The 16-bit image files use {white.bit_length()} bits: {white:,} is white."]
        )
    store_images(directory, images, size, replace(info, white=white), groups)


def _append_test_images(images: Images, test_images: Images, source: ImageFiles, test: ImageFiles) -> Images:
    if "test" in images.splits:
        raise BadInputError(
            f"--test requires a dataset without a test split; got --test {test.path}, but {source.path} already has a "
            "test split. Omit --test."
        )
    if len(set(test_images.splits)) > 1:
        raise BadInputError(
            f"--test {test.path} has several splits ({', '.join(sorted(set(test_images.splits)))}); expected 1. Pass "
            "the directory of a single split as --test."
        )
    labels = np.array(map_class_indices(images.classes, test_images.classes, str(test.path)))[test_images.labels]
    return replace(
        images,
        items=itertools.chain(images.items, test_images.items),
        labels=np.concatenate([images.labels, labels]),
        splits=[*images.splits, *["test"] * len(labels)],
    )
