"""Converting image files and arrays of any size, mode, layout and value range to uint8 pixels."""

import io
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bench.errors import BadInputError

ImageItem = Path | bytes | np.ndarray  # A file path, encoded file content, or decoded pixels.
ImageSize = tuple[int, int]  # (height, width)
MAX_DEFAULT_SIDE = 64
_EARLY_EXIT_IMAGE_COUNT = 16
_EXIF_ORIENTATION = 0x0112

PixelRange = tuple[float, float]  # The pixel values of black and white.
UNIT_RANGE, UINT8_RANGE = (0.0, 1.0), (0.0, 255.0)
_SUPPORTED_CHANNEL_COUNTS = (1, 3, 4)
# Non-uint8 arrays within 0 to 255 get UINT8_RANGE if their maximum exceeds _INTEGER_RANGE_THRESHOLD (integer values)
# or _FLOAT_RANGE_THRESHOLD (fractional values). Otherwise, unless they are within UNIT_RANGE, their range is their
# minimum and maximum, such as 0 to 16.
_INTEGER_RANGE_THRESHOLD, _FLOAT_RANGE_THRESHOLD = 31, 127
# At inference, pixel values may lie outside a custom training range (low, high) by _RANGE_TOLERANCE * (high - low).
_RANGE_TOLERANCE = 0.25


def open_image(
    item: ImageItem | Image.Image, size: ImageSize | None = None, white_level: int | None = None
) -> Image.Image:
    """Return `item` as an 8-bit RGB image, with its EXIF orientation applied and transparency composited on white.

    The image is resized to `size`, if specified. `white_level` is the value that maps to white in a 16-bit image.
    """
    if isinstance(item, Image.Image):
        image = ImageOps.exif_transpose(item)
    else:
        image = Image.fromarray(item) if isinstance(item, np.ndarray) else _open_with_exif_orientation(item, size)
    if image.mode[0] in "IF":
        image = _convert_to_8_bit(image, white_level or 65_535)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if size and size != (image.height, image.width):
        image = image.resize(size[::-1], Image.Resampling.BICUBIC)
    return image


def _open_with_exif_orientation(item: Path | bytes, size: ImageSize | None) -> Image.Image:
    content = item if isinstance(item, bytes) else item.read_bytes()
    image = Image.open(io.BytesIO(content))
    if size:
        side = 2 * max(size)
        image.draft(None, (side, side))  # JPEG decoding is several times faster at a reduced size.
    if image.getexif().get(_EXIF_ORIENTATION, 1) != 1:
        return ImageOps.exif_transpose(image)
    return image


def _convert_to_8_bit(image: Image.Image, white: int) -> Image.Image:
    """Rescale `image` to 8 bits. Pillow's `convert` would clip 16-bit and floating-point values to white."""
    values = np.asarray(image, np.float64)
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    elif values.max() > white:
        raise ValueError(f"its maximum value {values.max():.0f} exceeds the white level {white} of the training images")
    scaled = (values * (255 / white)).round().clip(0, 255)
    return Image.fromarray(scaled.astype(np.uint8))


def detect_white_level(sample: Iterable[ImageItem], items: Iterable[ImageItem]) -> int | None:
    """Return the value that represents white in 16-bit images, or None if `sample` contains no such image.

    Sensors often store 10 or 12 bits in 16-bit files, so the bit depth is inferred from the maximum over all `items`.
    """
    if not any(_read_high_bit_depth_maximum(item) is not None for item in sample):
        return None
    max_value = max(_read_high_bit_depth_maximum(item) or 0 for item in items)
    return max(2 ** max_value.bit_length() - 1, 255)


def _read_high_bit_depth_maximum(item: ImageItem) -> int | None:
    """Return the maximum pixel value of a 16-bit or 32-bit integer image, or None for any other `item`."""
    try:
        with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as image:  # type: ignore[arg-type]
            return int(np.asarray(image).max()) if image.mode[0] == "I" else None
    except Exception:  # decode_images() reports all unreadable images together.
        return None


def infer_image_size(sample: Iterable[ImageItem]) -> ImageSize:
    """Return the default size for a dataset, based on the images in `sample`.

    Small images that all have the same size keep it. Otherwise the result is a square whose side is the median of the
    shorter sides, and at most MAX_DEFAULT_SIDE.
    """
    sizes = []
    for item in sample:
        try:
            image = open_image(item, white_level=2**32)
        except Exception:  # decode_images() reports all unreadable images together.
            continue
        sizes.append((image.height, image.width))
        if len(sizes) >= _EARLY_EXIT_IMAGE_COUNT and min(map(min, sizes)) >= MAX_DEFAULT_SIDE:
            break
    if not sizes:
        return MAX_DEFAULT_SIDE, MAX_DEFAULT_SIDE
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_DEFAULT_SIDE:
        return sizes[0]
    side = min(int(statistics.median(map(min, sizes))), MAX_DEFAULT_SIDE)
    return side, side


def is_image(sample: Any) -> bool:
    return isinstance(sample, Image.Image | Path | str | bytes) or np.ndim(sample) > 1


def to_image_items(images: Sequence[Any]) -> list[ImageItem]:
    """Convert `images` to items. Arrays get the shape (height, width[, channels]) and keep their values."""
    return [_to_image_item(image) for image in images]


def _to_image_item(image: Any) -> ImageItem:
    if isinstance(image, str | Path | bytes):
        return Path(image) if isinstance(image, str) else image
    # Images with more than 8 bits per channel are rescaled together later, like arrays.
    if isinstance(image, Image.Image) and image.mode[0] != "I":
        return np.asarray(open_image(image))
    values = np.asarray(image)
    if (
        values.ndim == 3
        and values.shape[2] not in _SUPPORTED_CHANNEL_COUNTS
        and values.shape[0] in _SUPPORTED_CHANNEL_COUNTS
    ):
        values = values.transpose(1, 2, 0)
    if not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _SUPPORTED_CHANNEL_COUNTS)):
        raise BadInputError(
            f"An image has the shape {values.shape}; expected (height, width), or (height, width, channels) or "
            "(channels, height, width) with 1, 3 or 4 channels."
        )
    return values[..., 0] if values.shape[2:] == (1,) else values


def infer_pixel_range(items: Sequence[ImageItem]) -> PixelRange | None:
    """Return the pixel values of black and white, or None if all `items` are uint8 arrays or files.

    For normalized images, the result is their minimum and maximum.
    """
    arrays = _select_non_uint8_arrays(items)
    if not arrays:
        return None
    low = float(np.min([array.min() for array in arrays]))
    high = float(np.max([array.max() for array in arrays]))
    if not np.isfinite(low + high):
        raise BadInputError(
            f"Some pixels are not finite numbers (minimum {low}, maximum {high}). Repair or remove those images."
        )
    if low >= 0 and high <= 1 + 1e-5:
        return UNIT_RANGE
    is_integral = all((array == array.round()).all() for array in arrays)
    is_uint8_scale = high > _FLOAT_RANGE_THRESHOLD or (is_integral and high > _INTEGER_RANGE_THRESHOLD)
    return UINT8_RANGE if low >= 0 and high <= 255 and is_uint8_scale else (low, high)


def resolve_inference_range(items: Sequence[ImageItem], training_range: PixelRange | None) -> PixelRange | None:
    """Return the pixel range for converting `items` at inference time.

    If `training_range` is not a standard range, raise BadInputError unless `items` are scaled like the training images.
    """
    actual_range = infer_pixel_range(items)
    if (
        training_range == UINT8_RANGE
        and actual_range
        and actual_range != UNIT_RANGE
        and actual_range[0] >= 0
        and actual_range[1] <= 255
    ):
        return UINT8_RANGE
    if training_range in (None, UNIT_RANGE, UINT8_RANGE):
        if actual_range not in (None, UNIT_RANGE, UINT8_RANGE):
            raise BadInputError(
                f"The pixel values range from {format_pixel_range(actual_range)}. Pass unnormalized images: "
                "from 0 to 1, or from 0 to 255 as uint8."
            )
        return actual_range
    assert training_range is not None
    margin = _RANGE_TOLERANCE * (training_range[1] - training_range[0])
    if (
        actual_range is None
        or actual_range[0] < training_range[0] - margin
        or actual_range[1] > training_range[1] + margin
    ):
        raise BadInputError(
            f"The model was trained on arrays with values from {format_pixel_range(training_range)}, and accepts "
            f"values up to {margin:.3g} outside that range. Pass arrays normalized like the training images; got "
            f"{format_pixel_range(actual_range) or 'uint8 arrays or image files'}."
        )
    return training_range


def format_pixel_range(pixel_range: PixelRange | None) -> str:
    return " to ".join(f"{value:.3g}" for value in pixel_range or ())


def _select_non_uint8_arrays(items: Sequence[ImageItem]) -> list[np.ndarray]:
    return [item for item in items if isinstance(item, np.ndarray) and item.dtype != np.uint8]


def convert_to_uint8(items: Sequence[ImageItem], pixel_range: PixelRange | None) -> Iterator[ImageItem]:
    low, high = pixel_range or UINT8_RANGE
    for item in items:
        if isinstance(item, np.ndarray) and item.dtype != np.uint8:
            scaled = (item.astype(np.float32) - low) * (255 / ((high - low) or 1))
            yield scaled.round().clip(0, 255).astype(np.uint8)
        else:
            yield item
