"""Bulk image decoding, in worker processes when the dataset is large enough to benefit."""

import itertools
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from bench.data.images.pixels import ImageItem, ImageSize, open_image
from bench.errors import BadInputError, BenchError

MAX_IMAGES = 20_000_000
MAX_DECODED_BYTES = 200 * 10**9
_MIN_IMAGES_FOR_WORKERS = 1000
_SMALL_CHUNK_SIZE = 100
_LARGE_CHUNK_SIZE = 1000
_MIN_IMAGES_FOR_LARGE_CHUNKS = 20_001
_MAX_REPORTED_FAILURES = 200


class _DecodeFailure(NamedTuple):
    chunk_offset: int  # The index of the image within its chunk.
    path: Path | None
    reason: str


class _DecodeOptions(NamedTuple):
    size: ImageSize
    white_level: int | None


_DecodedChunk = tuple[np.ndarray, list[_DecodeFailure]]


def decode_images(
    items: Iterable[ImageItem], image_count: int, size: ImageSize, dataset_name: str, white_level: int | None = None
) -> Generator[np.ndarray, None, None]:
    """Yield the decoded `items` in order, in chunks of shape (images, height, width, 3).

    After the last chunk, raise a single BadInputError that lists the unreadable images, if there are any.
    """
    height, width = size
    if image_count > MAX_IMAGES or image_count * height * width * 3 > MAX_DECODED_BYTES:
        decoded_gigabytes = image_count * height * width * 3 / 1e9
        limit = f"{MAX_IMAGES:,} images" if image_count > MAX_IMAGES else f"{MAX_DECODED_BYTES // 10**9} GB decoded"
        raise BadInputError(
            f"{dataset_name}: {image_count:,} images of {width} x {height} ({decoded_gigabytes:,.1f} GB decoded) "
            f"exceed the limit of {limit}. Use a smaller --image-size or a sample of the data."
        )
    unreadable = []
    decoded_count = 0
    with closing(_decode_chunks(iter(items), image_count, _DecodeOptions(size, white_level))) as chunks:
        for pixels, failures in chunks:
            for failure in failures:
                location = failure.path or f"row {decoded_count + failure.chunk_offset + 1}"
                unreadable.append(f"{location} ({failure.reason})")
            decoded_count += len(pixels)
            yield pixels
    if unreadable:
        lines = [f"{dataset_name}: {len(unreadable)} images cannot be read. Repair or remove them:"]
        lines += unreadable[:_MAX_REPORTED_FAILURES]
        if len(unreadable) > _MAX_REPORTED_FAILURES:
            lines.append("...")
        raise BadInputError("\n  ".join(lines))


def _decode_chunks(
    items: Iterator[ImageItem], image_count: int, decode_options: _DecodeOptions
) -> Generator[_DecodedChunk, None, None]:
    chunk_size = _LARGE_CHUNK_SIZE if image_count >= _MIN_IMAGES_FOR_LARGE_CHUNKS else _SMALL_CHUNK_SIZE
    remaining_chunks = iter(lambda: list(itertools.islice(items, chunk_size)), [])
    first_chunk = next(remaining_chunks, [])
    chunks = itertools.chain([first_chunk], remaining_chunks)
    if image_count < _MIN_IMAGES_FOR_WORKERS or isinstance(first_chunk[0], np.ndarray):
        yield from (_decode_chunk(chunk, decode_options) for chunk in chunks)
    else:
        yield from _decode_in_workers(chunks, decode_options)


def _decode_chunk(items: list[ImageItem], decode_options: _DecodeOptions) -> _DecodedChunk:
    pixels = np.zeros((len(items), *decode_options.size, 3), np.uint8)
    failures = []
    for index, item in enumerate(items):
        try:
            pixels[index] = np.asarray(open_image(item, *decode_options))
        except Exception as error:  # Each Pillow decoder raises its own exception types.
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)
            failures.append(_DecodeFailure(index, item if isinstance(item, Path) else None, reason))
    return pixels, failures


def _decode_in_workers(chunks: Iterator[list[ImageItem]], decode_options: _DecodeOptions) -> Iterator[_DecodedChunk]:
    from joblib import cpu_count

    with ExitStack() as stack:
        first_chunks = list(itertools.islice(chunks, cpu_count()))
        busy_workers = deque(stack.enter_context(closing(_DecodeWorker())) for _ in first_chunks)
        for worker, chunk in zip(busy_workers, first_chunks, strict=True):
            worker.send_chunk(chunk, decode_options)
        while busy_workers:
            worker = busy_workers.popleft()
            next_chunk = next(chunks, None)  # Read the next chunk while the workers decode.
            decoded = worker.receive_chunk()
            if next_chunk:
                worker.send_chunk(next_chunk, decode_options)
                busy_workers.append(worker)
            yield decoded


class _DecodeWorker:
    """A subprocess that decodes the chunks sent to its stdin, and exits when stdin is closed.

    Unlike a process pool worker, it cannot outlive a killed parent process, and it prints nothing on Ctrl-C.
    """

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as decoding; decoding.run_decode_worker()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert self.process.stdin and self.process.stdout
        self.requests = self.process.stdin
        self.responses = self.process.stdout

    def send_chunk(self, items: list[ImageItem], decode_options: _DecodeOptions) -> None:
        with suppress(OSError):  # receive_chunk() reports a worker that has exited.
            pickle.dump((items, decode_options), self.requests)
            self.requests.flush()

    def receive_chunk(self) -> _DecodedChunk:
        try:
            return pickle.load(self.responses)
        except (EOFError, pickle.UnpicklingError):
            raise BenchError(
                f"The image decoding worker exited with status {self.process.wait()} (PID {self.process.pid}); "
                "expected a decoded chunk on its stdout."
            ) from None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.responses.close()
        with suppress(OSError):
            self.requests.close()


def run_decode_worker() -> None:
    """Decode chunks from stdin and write the results to stdout. This is the entry point of `_DecodeWorker`."""
    while True:
        items, decode_options = pickle.load(sys.stdin.buffer)
        pickle.dump(_decode_chunk(items, decode_options), sys.stdout.buffer)
        sys.stdout.buffer.flush()
