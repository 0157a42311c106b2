"""The registry entries that the files in models/ and datasets/ define."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from bench.config.recipe import Recipe
    from bench.config.specs import PretrainedInputConfig


@dataclass(frozen=True)
class ModelEntry:
    """A model's builder, training recipes and metadata.

    Define an instance at module level, either in a file in `models/` or in the file of your own model.

    Attributes:
        name: The name that selects the model, as in `--models NAME`.
        build: A function `build(input_shape, outputs, **arguments)` that returns the model, or a constructor.
        description: The one-line description in the list of models.
        recipes: The model's training recipes by name. Any other recipe is derived from its architecture.
        images_only: Whether the model requires image data.
        initialise: A function `initialise(model, inputs)` that sets weights from a sample of preprocessed training
            inputs. Its duration counts as training time.
        bands: The expected accuracy range `(low, high)`, by dataset name.
        note: A remark about the model that is shown in the report.
        pretrained_inputs: The normalization and image size that the pretrained weights require.
        lr: If set and `recipes` has no `tuned` recipe, selects the general recipe with this learning rate.
        files: The source files that define the model. The registry sets this field.
        altered: How the architecture differs from the timm or torchvision model that it is named after.
        tables_only: Whether the model requires tabular data.
        build_architecture: A variant of `build` that does not download pretrained weights.
    """

    name: str
    build: Callable[..., nn.Module]
    description: str = ""
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    images_only: bool = False
    initialise: Callable[[Any, Tensor], None] | None = None
    bands: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    note: str = ""
    pretrained_inputs: PretrainedInputConfig | None = None
    lr: float | None = None
    files: tuple[Path, ...] = ()
    altered: str = ""
    tables_only: bool = False
    build_architecture: Callable[..., nn.Module] | None = None

    def disable_download(self) -> ModelEntry:
        """Return a copy of the entry that does not download pretrained weights.

        Returns:
            An entry whose `build` is `build_architecture` if that is set, and is otherwise unchanged.
        """
        return replace(self, build=self.build_architecture or self.build)


@dataclass(frozen=True)
class Images:
    """The labeled images that a `Source` reads, before decoding.

    Attributes:
        items: The images, each a path, encoded bytes or a uint8 array of shape `(height, width[, channels])`. They are
            iterated once, in order.
        labels: The label of each image, as an index into `classes`.
        splits: The split of each image: "train", "val" or "test".
        classes: The class names.
        superclasses: A mapping from class name to superclass name, if the dataset has superclasses.
    """

    items: Iterable[Path | bytes | np.ndarray]
    labels: Sequence[int] | np.ndarray
    splits: Sequence[str]
    classes: Sequence[str]
    superclasses: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Download:
    """A dataset file to download.

    Attributes:
        url: The URL of the file.
        checksum: The expected digest of the file, as "sha256:HEX" or "md5:HEX".
    """

    url: str
    checksum: str

    @property
    def name(self) -> str:
        """The file name, which is the last path segment of `url`."""
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Source:
    """One file format in which a dataset is published.

    Attributes:
        patterns: Glob patterns. A directory contains the dataset if every pattern matches a file in it.
        read: A function that takes the matching paths and returns their `Images`.
        downloads: The files to download if the dataset is not on disk.
    """

    patterns: tuple[str, ...]
    read: Callable[[list[Path]], Images]
    downloads: tuple[Download, ...] = ()


@dataclass(frozen=True)
class DatasetEntry:
    """A built-in image dataset's sources and metadata.

    Define an instance at module level in a file in `datasets/`.

    Attributes:
        name: The name that selects the dataset, as in `--dataset NAME`.
        description: The one-line description in the list of datasets.
        credit: The attribution that is shown in the report.
        shape: The image shape, as `(channels, height, width)`.
        outputs: The number of classes.
        sources: The available file formats, in order of preference.
        per_class: The expected number of images per class, by split name. It is used to validate the files.
        folders: The directories to search for the files, either absolute or relative to the data directory.
        mirror: Whether a horizontal flip preserves an image's label.
    """

    name: str
    description: str
    credit: str
    shape: tuple[int, int, int]
    outputs: int
    sources: tuple[Source, ...]
    per_class: Mapping[str, int] = field(default_factory=dict)
    folders: tuple[str, ...] = ()
    mirror: bool = False
