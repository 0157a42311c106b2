"""Finding image files and their labels and splits, from directory names."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from bench.data.names import SPLIT_ALIASES, infer_split_name, tokenize_name
from bench.errors import BadInputError

# Suffixes of image formats for which Pillow may have no decoder. These files are reported as unreadable, not skipped.
_EXTRA_IMAGE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".dcm"}
_NON_IMAGE_SUFFIXES = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".bufr", ".grib"}
_IGNORED_NAMES = ("__MACOSX", "@eaDir", "__pycache__", ".ipynb_checkpoints", ".git", ".venv")
# A directory whose name has only _GENERIC_DIRECTORY_WORDS and split names, such as `train_images`, is not a class.
_GENERIC_DIRECTORY_WORDS = {
    "set",
    "data",
    "dataset",
    "image",
    "images",
    "img",
    "imgs",
    "part",
    "batch",
    "unknown",
    "unlabeled",
    "unlabelled",
}
type DirectoryParts = tuple[str, ...]  # The directory names between the dataset root and an image.


class ImageAssignment(NamedTuple):
    """The split and the class label of one image."""

    split: str
    label: str | None


@cache
def _get_image_suffixes() -> tuple[str, ...]:
    readable = {suffix for suffix, image_format in Image.registered_extensions().items() if image_format in Image.OPEN}
    return tuple((readable | _EXTRA_IMAGE_SUFFIXES) - _NON_IMAGE_SUFFIXES)


def _is_hidden_name(name: str) -> bool:
    return name in _IGNORED_NAMES or (name.startswith(".") and not name.startswith(".."))


def _is_image_filename(name: str) -> bool:
    return name.lower().endswith(_get_image_suffixes()) and not _is_hidden_name(name)


def iter_image_files(directory: Path) -> Iterator[str]:
    """Yield the path of every image under `directory`, recursively and in a deterministic order.

    The paths are strings instead of Path objects, because there may be millions.
    """
    visited = set()
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True, onerror=_raise_listing_error):
        if (real_path := os.path.realpath(parent)) in visited:  # `parent` was already visited through another path.
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not _is_hidden_name(name))
        yield from (f"{parent}{os.sep}{name}" for name in sorted(filter(_is_image_filename, filenames)))


def _raise_listing_error(error: OSError) -> None:
    raise BadInputError(
        f"Cannot list the directory {error.filename}: {error.strerror}. "
        "Grant read permission, or move it out of the dataset directory."
    )


def find_hidden_class_directories(root: Path, image_paths: Iterable[str]) -> list[Path]:
    """Return the hidden directories that contain images and are siblings of other image directories.

    The user may have intended them as classes.
    """
    image_directories = {os.path.dirname(path) for path in image_paths}  # noqa: PTH120
    parents = {directory.parent for directory in map(Path, image_directories) if directory != root}
    hidden_directories = (
        directory for parent in parents for directory in parent.glob(".*/") if _is_hidden_name(directory.name)
    )
    return sorted(
        directory
        for directory in hidden_directories
        if directory.name not in _IGNORED_NAMES and any(map(_is_image_filename, os.listdir(directory)))  # noqa: PTH208
    )


def is_generic_directory_name(name: str) -> bool:
    """Return whether `name` is generic instead of a class name, such as `images` or `HAM10000_images_part_1`.

    Split names such as `test_set` are generic too.
    """
    tokens = set(tokenize_name(name))
    return bool(tokens) and (tokens <= _GENERIC_DIRECTORY_WORDS | SPLIT_ALIASES.keys() or {"images", "part"} <= tokens)


def assign_splits_and_labels(root: Path, image_paths: list[str]) -> dict[str, ImageAssignment]:
    """Map each of `image_paths` to its split and label. An image outside a class directory has no label."""
    prefix_length = len(str(root)) + 1
    parts_by_path = {path: tuple(path[prefix_length:].split(os.sep)[:-1]) for path in image_paths}  # noqa: PTH206
    stripped_parts = _strip_wrapper_directories(set(parts_by_path.values()))
    assignments = (
        _assign_from_split_directories(root, stripped_parts)
        if _has_split_directories(set(stripped_parts.values()))
        else _assign_from_class_directories(root, stripped_parts)
    )
    return {path: assignments[parts] for path, parts in parts_by_path.items()}


def _strip_wrapper_directories(all_parts: set[DirectoryParts]) -> dict[DirectoryParts, DirectoryParts]:
    """Map each of `all_parts` to itself without the common wrapper directories, such as an archive's root."""
    depth = 0
    while all(len(parts) > depth + 1 for parts in all_parts) and len({parts[depth] for parts in all_parts}) == 1:
        depth += 1
    return {parts: parts[depth:] for parts in all_parts}


def _has_split_directories(all_parts: set[DirectoryParts]) -> bool:
    """Return whether the top-level directories are splits instead of classes.

    A split word alone is not sufficient: `train` may be a class, and so may `test_tube` next to `bullet_train`.
    """
    splits = {parts[0]: infer_split_name(parts[0]) for parts in all_parts if parts}
    training = {name for name, split in splits.items() if split == "train"}
    held_out = {name for name, split in splits.items() if split not in (None, "train")}
    with_subdirectories = {parts[0] for parts in all_parts if len(parts) > 1}
    has_matching_pair = bool(
        {_get_non_split_words(name) for name in training} & {_get_non_split_words(name) for name in held_out}
    )
    all_are_splits = bool(training) and len(training | held_out) == len(splits)
    return has_matching_pair or all_are_splits or any(map(is_generic_directory_name, training & with_subdirectories))


def _get_non_split_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in tokenize_name(name) if word not in SPLIT_ALIASES)


def _assign_from_class_directories(
    root: Path, stripped_parts: dict[DirectoryParts, DirectoryParts]
) -> dict[DirectoryParts, ImageAssignment]:
    """Assign splits and labels for the layouts CLASS/ and CLASS/SPLIT/."""
    nested_splits = {SPLIT_ALIASES.get(parts[1].lower()) if parts[1:] else None for parts in stripped_parts.values()}
    if "train" in nested_splits and None not in nested_splits:
        return {
            full_parts: ImageAssignment(SPLIT_ALIASES[parts[1].lower()], parts[0])
            for full_parts, parts in stripped_parts.items()
        }
    top_names = {parts[0] for parts in stripped_parts.values() if parts}
    for name in sorted(top_names):
        is_held_out = infer_split_name(name) in ("val", "test") and is_generic_directory_name(name)
        if is_held_out and len(top_names) > 1 and "invalid" not in map(str.lower, top_names):
            raise BadInputError(
                f"{root}: {name}/ is named like a split, but there is no train/ next to it. Move the training "
                "classes into train/, or rename it if it is a class."
            )
    return {
        full_parts: ImageAssignment("train", parts[0] if parts else None)
        for full_parts, parts in stripped_parts.items()
    }


def _assign_from_split_directories(
    root: Path, stripped_parts: dict[DirectoryParts, DirectoryParts]
) -> dict[DirectoryParts, ImageAssignment]:
    """Assign splits and labels for the layout SPLIT/CLASS/."""
    parts_by_top_name: dict[str, dict[DirectoryParts, DirectoryParts]] = defaultdict(dict)
    for full_parts, parts in stripped_parts.items():
        parts_by_top_name[parts[0] if parts else ""][full_parts] = parts[1:]
    assignments = {full_parts: ImageAssignment("train", None) for full_parts in parts_by_top_name.pop("", {})}
    for top_name in [top_name for top_name in parts_by_top_name if infer_split_name(top_name) == "train"]:
        child_parts = parts_by_top_name.pop(top_name)
        unwrapped = _strip_wrapper_directories(set(child_parts.values()))
        assignments |= {
            full_parts: ImageAssignment("train", next(iter(unwrapped[parts]), None))
            for full_parts, parts in child_parts.items()
        }
    classes = {assignment.label for assignment in assignments.values()}
    for top_name, child_parts in parts_by_top_name.items():
        split = infer_split_name(top_name)
        for full_parts, parts in child_parts.items():
            # Match classes by name, so that a class missing from test/ does not shift the other labels.
            candidates = [
                name for name in parts if name in classes or not (name == top_name or is_generic_directory_name(name))
            ]
            label = next((name for name in candidates if name in classes), next(iter(candidates), None))
            if label and not split:
                raise BadInputError(
                    f"{root / top_name} is next to train/, but is not val/ or test/: expected a validation or test "
                    f"split name; got {top_name!r}. Rename or move the directory."
                )
            assignments[full_parts] = ImageAssignment(split or "test", label)
    return assignments
