"""Checkpoint checksums and metadata: fitted preprocessing, sample hashes and model fingerprints. Needs no torch."""

import base64
import json
import zlib
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate
from pathlib import Path

import numpy as np
import safetensors

from bench.config.specs import Overrides

CHECKSUM_KEY = "crc32"  # Key of the checksum in the safetensors metadata.

# The maximum size in bits (32 MB) of one `SampleHashes`, because a safetensors header is limited to 100 MB.
_MAX_ENCODED_BITS = 8 * 32 * 10**6
# Bits stored per hash in addition to log2 of the hash count. The false positive rate is 2**-32.
_EXTRA_HASH_BITS = 32


def compute_checksum(content: bytes) -> str:
    """Return the CRC-32 of the safetensors file `content`: its header, without the checksum entry, and its tensors."""
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:header_end])
    header.setdefault("__metadata__", {}).pop(CHECKSUM_KEY, None)
    header_crc = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    return f"{zlib.crc32(memoryview(content)[header_end:], header_crc):08x}"


def read_metadata(path: Path) -> dict[str, str] | None:
    """Return the metadata of `path`, or None if the file is missing or has an invalid header or length."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return None


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether `path` has a valid header and length and, if it stores a checksum, whether that matches."""
    metadata = read_metadata(path)
    return metadata is not None and (
        CHECKSUM_KEY not in metadata or metadata[CHECKSUM_KEY] == compute_checksum(path.read_bytes())
    )


@dataclass(frozen=True)
class NumericFeature:
    """A numeric column, encoded as one input, plus an indicator input if the training rows have missing values."""

    name: str
    width: int  # Number of model inputs.
    centre: float  # Offset that is subtracted before the power transform.
    spread: float  # Scale that the value is divided by before the power transform.
    power: float  # Lambda of the Yeo-Johnson transform.
    mean: float  # Mean after the power transform.
    deviation: float  # Standard deviation after the power transform.


@dataclass(frozen=True)
class CategoricalFeature:
    """A categorical column, one-hot encoded.

    It has one input per frequent category, then one for missing values and one for rare categories, each only if the
    training rows contain any. A column with rare categories also has target encoding inputs, which distinguish all
    categories by the mean target of their training rows.
    """

    name: str
    width: int
    categories: list[str]
    gaps: bool  # Whether the training rows have missing values.
    rare: bool  # Whether the training rows have values that are not in `categories`.
    # Target encoding by category. The key "" represents a missing value.
    effects: dict[str, list[float]] = field(default_factory=dict)


Feature = NumericFeature | CategoricalFeature


@dataclass(frozen=True)
class TableEncoding:
    features: list[Feature] | None = None
    # Regression targets are standardized as (target - centre) / spread. Both are None for classification.
    centre: float | None = None
    spread: float | None = None

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features or [])

    @property
    def columns(self) -> list[str]:
        """The sorted names of the source columns of the features. A date column produces several features."""
        return sorted({feature.name.partition("\n")[0] for feature in self.features or []})

    @property
    def numeric_input_indices(self) -> tuple[int, ...] | None:
        """The indices of the inputs that come from numeric columns."""
        if self.features is None:
            return None
        starts = accumulate((feature.width for feature in self.features), initial=0)
        return tuple(
            start for start, feature in zip(starts, self.features, strict=False) if isinstance(feature, NumericFeature)
        )

    def scale_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets` standardized for the loss function. Class labels are returned unchanged."""
        if self.centre is None or self.spread is None:
            return targets
        return ((targets - self.centre) / self.spread).astype(np.float32)

    def unscale_outputs(self, outputs: np.ndarray) -> np.ndarray:
        if self.centre is None or self.spread is None:
            return outputs
        return outputs.astype(float) * self.spread + self.centre


@dataclass(frozen=True)
class PixelScaling:
    """Per-channel normalization, applied after the pixels are divided by 255."""

    mean: list[float]
    deviation: list[float]  # Standard deviation.
    size: int = 0  # Side length that images are resized to; 0 disables resizing.


def compute_membership_mask(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Return `np.isin(hashes, reference_hashes)`, about 10 times faster for a million hashes."""
    reference_hashes = np.sort(reference_hashes)
    return np.searchsorted(reference_hashes, hashes, "left") < np.searchsorted(reference_hashes, hashes, "right")


@dataclass(frozen=True)
class SampleHashes:
    dropped_bits: int
    content: str  # Deltas of the sorted hashes, split into byte planes, compressed and Base64-encoded.

    @classmethod
    def encode(cls, hashes: np.ndarray, min_dropped_bits: int = 0) -> "SampleHashes":
        """Encode the uint64 array `hashes`, dropping at least `min_dropped_bits` low bits of each hash."""
        extra_bits = min(_EXTRA_HASH_BITS, _MAX_ENCODED_BITS // max(len(hashes), 1))
        dropped_bits = max(64 - len(hashes).bit_length() - extra_bits, min_dropped_bits)
        differences = np.diff(np.sort(hashes) >> np.uint64(dropped_bits), prepend=np.uint64(0)).astype("<u8")
        planes = differences.view(np.uint8).reshape(-1, 8).T.tobytes()
        return cls(dropped_bits, base64.b64encode(zlib.compress(planes, level=1)).decode())

    def decode(self) -> np.ndarray:
        """Return the hashes in ascending order, with the dropped bits set to zero."""
        planes = np.frombuffer(zlib.decompress(base64.b64decode(self.content)), np.uint8).reshape(8, -1)
        return planes.T.copy().view("<u8").ravel().cumsum() << np.uint64(self.dropped_bits)

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        shift = np.uint64(self.dropped_bits)
        return compute_membership_mask(hashes >> shift << shift, self.decode())

    def union(self, hashes: np.ndarray) -> "SampleHashes":
        return self.encode(np.concatenate([self.decode(), hashes[~self.contains(hashes)]]), self.dropped_bits)


@dataclass(frozen=True)
class SeenSamples:
    training: SampleHashes
    validation: SampleHashes  # Samples used to select the epoch and fit the temperature.


class FingerprintComponent(StrEnum):
    """The components of a fingerprint, in comparison order."""

    INITIAL_WEIGHTS = "initial_weights"
    EVALUATION_OUTPUTS = "evaluation_outputs"
    TRAINING_OUTPUTS = "training_outputs"
    GRADIENTS = "gradients"
    STATE_UPDATES = "state_updates"  # Buffer updates in a training pass, such as BatchNorm statistics.
    INITIALIZER_RESULTS = "initializer_results"


@dataclass(frozen=True)
class Observation:
    values: list[float]
    tolerance: float = 0.0  # The maximum distance to a matching observation, relative to the larger norm.
    generator: str = ""  # Digest of the random number generator, if `values` depend on it.

    def compute_relative_distance(self, other: "Observation") -> float:
        """Return the Euclidean distance to `other`, relative to the larger of the two norms."""
        if len(self.values) != len(other.values):
            return 1.0
        scale = max(np.linalg.norm(self.values), np.linalg.norm(other.values))
        return float(np.linalg.norm(np.subtract(self.values, other.values)) / scale) if scale else 0.0

    def is_inconsistent_with(self, actual: "Observation") -> bool:
        """Return whether `actual` differs from this observation by more than `tolerance`.

        Values from different random number generators, such as on x86 and ARM, are not comparable and return False.
        """
        is_comparable = self.generator == actual.generator or not (self.generator and actual.generator)
        return is_comparable and self.compute_relative_distance(actual) > self.tolerance


@dataclass(frozen=True)
class Fingerprint:
    """Fingerprint of an untrained model, built with seed 0 from the first four fields."""

    input_shape: list[int]
    outputs: int
    number_inputs: tuple[int, ...] | None
    arguments: Overrides
    parameters: str  # Digest of the parameter shapes and of which parameters are trainable.
    libraries: str  # Library versions, which may affect the seeded weights.
    observations: dict[FingerprintComponent, Observation] = field(default_factory=dict)
