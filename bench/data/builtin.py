"""Built-in datasets: locating, downloading and decoding them, and the disk space that they use."""

import contextlib
import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from bench.data import cache
from bench.data.cache import compute_file_fingerprint, ensure_cache_entry, get_cache_directory
from bench.data.images.pixels import infer_image_size
from bench.data.images.writing import store_images
from bench.errors import BadInputError, DataUnavailableError, format_error
from bench.registry.entries import DatasetEntry, Images, Source
from bench.registry.lookup import get_dataset_registry
from bench.storage.data_info import DataInfo, DatasetType
from bench.tasks import CLASSIFICATION

PROBE_TIMEOUT_SECONDS = 8
READ_TIMEOUT_SECONDS = 30
MAX_RETRIES = 2

_SHAPE_SAMPLE_SIZE = 16


def download_first_available(sources: Sequence[Source], directory: Path, log: Callable[[str], None]) -> list[str]:
    """Download the first available source in `sources` into `directory`.

    Return an empty list on success, or else one error message per source.
    """
    failures = _find_unreachable_urls([source.downloads[0].url for source in sources])
    for source in sources:
        first_url = source.downloads[0].url
        if first_url in failures:
            continue
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with FileLock(directory / ".lock"):
                _download_source(source, directory, log)
            return []
        # requests raises subclasses of OSError, and a checksum mismatch raises ValueError.
        except (OSError, ValueError) as error:
            failures[first_url] = format_error(error)
    return [f"{url.split('/')[2]}: {reason}" for url, reason in failures.items()]


def _download_source(source: Source, directory: Path, log: Callable[[str], None]) -> None:
    import pooch  # pooch is imported lazily, because most runs download no files.

    pooch.get_logger().setLevel("WARNING")
    files = {download.name: download for download in source.downloads}
    fetcher = pooch.create(
        directory,
        base_url="",
        registry={name: download.checksum for name, download in files.items()},
        urls={name: download.url for name, download in files.items()},
        retry_if_failed=MAX_RETRIES,
    )
    for name, download in files.items():
        log(f"Downloading {download.url}")
        # `progressbar` requires tqdm, which is installed as a dependency of huggingface_hub.
        downloader = pooch.HTTPDownloader(
            progressbar=sys.stderr.isatty(), chunk_size=1 << 20, timeout=READ_TIMEOUT_SECONDS
        )
        fetcher.fetch(name, downloader=downloader)


def _find_unreachable_urls(urls: list[str]) -> dict[str, str]:
    """Return an error message for each URL in `urls` whose host does not respond.

    All requests share one deadline, because a DNS lookup has no timeout of its own.
    """
    import requests  # requests is imported lazily, because most runs download no files.

    failures = dict.fromkeys(urls, f"no response within {PROBE_TIMEOUT_SECONDS} s")

    def probe_url(url: str) -> None:
        with contextlib.suppress(requests.RequestException):
            requests.head(url, timeout=PROBE_TIMEOUT_SECONDS)
            del failures[url]

    threads = [threading.Thread(target=probe_url, args=(url,), daemon=True) for url in urls]
    deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(failures)


class DatasetFiles(NamedTuple):
    """The local files of a dataset, and the source that can read them."""

    source: Source
    paths: list[Path]


def describe_builtin_dataset(entry: DatasetEntry, image_size: int | None = None) -> DataInfo:
    """Return the metadata of `entry` that is available without reading its files."""
    shape = [entry.shape[0], image_size, image_size] if image_size else list(entry.shape)
    return DataInfo(
        entry.name,
        DatasetType.IMAGES,
        CLASSIFICATION,
        shape,
        entry.outputs,
        mirror=entry.mirror,
        builtin=True,
        credit=entry.credit,
    )


def ensure_builtin_cached(
    entry: DatasetEntry, data_dir: Path | None, image_size: int | None, log: Callable[[str], None]
) -> Path:
    """Return the cache directory of `entry`, downloading and decoding the dataset if necessary."""
    dataset_files = locate_dataset_files(entry, data_dir, log)
    try:
        return _decode_into_cache(entry, dataset_files, image_size, log)
    except BadInputError:
        if not set(dataset_files.paths) & set(list_downloaded_files(entry)):
            raise
    # The invalid files are in the download cache, so download each file with a checksum mismatch again.
    return _decode_into_cache(entry, _download_dataset(entry, [dataset_files.source], log), image_size, log)


def locate_dataset_files(entry: DatasetEntry, data_dir: Path | None, log: Callable[[str], None]) -> DatasetFiles:
    """Find the files of `entry` in `data_dir`, a system directory or the download cache, or else download them."""
    if data_dir and not data_dir.is_dir():
        reason = "is not a directory" if data_dir.exists() else "does not exist"
        raise BadInputError(f"The data directory {data_dir} {reason}. Correct --data-dir or BENCH_DATA_DIR.")
    system_dirs = [Path(directory) for directory in entry.folders if Path(directory).is_absolute()]
    subdirectories = [directory for directory in (*entry.folders, "") if not Path(directory).is_absolute()]
    user_dirs = [data_dir.absolute() / directory for directory in subdirectories] if data_dir else []
    if dataset_files := _find_dataset_files(entry, user_dirs):
        return dataset_files
    _check_no_partial_copy(entry, user_dirs)
    if dataset_files := _find_dataset_files(entry, [*system_dirs, _get_download_directory(entry)]):
        return dataset_files
    return _download_dataset(entry, list(entry.sources), log)


def list_downloaded_files(entry: DatasetEntry) -> list[Path]:
    paths = (_get_download_directory(entry) / file.name for source in entry.sources for file in source.downloads)
    return [path for path in paths if path.is_file()]


def _get_download_directory(entry: DatasetEntry) -> Path:
    return get_cache_directory() / "downloads" / (entry.folders[0] if entry.folders else entry.name)


def _download_dataset(entry: DatasetEntry, sources: list[Source], log: Callable[[str], None]) -> DatasetFiles:
    directory = _get_download_directory(entry)
    failures = download_first_available([source for source in sources if source.downloads], directory, log)
    if not failures and (dataset_files := _find_dataset_files(entry, [directory])):
        return dataset_files
    raise DataUnavailableError(
        f"Accuracy on {entry.name} was not measured: there is no local copy, and it could not be downloaded "
        f"({'; '.join(failures)}). Set --data-dir to a local copy, or use --dataset digits, which needs no "
        "download."
    )


def _find_dataset_files(entry: DatasetEntry, search_dirs: list[Path]) -> DatasetFiles | None:
    for directory, source in itertools.product(search_dirs, entry.sources):
        matches = [sorted(directory.glob(pattern)) for pattern in source.patterns]
        if all(matches):
            return DatasetFiles(source, [path for paths in matches for path in paths])
    return None


def _check_no_partial_copy(entry: DatasetEntry, search_dirs: list[Path]) -> None:
    """Raise BadInputError if a directory in `search_dirs` contains only some of the files of a source."""
    for directory, source in itertools.product(search_dirs, entry.sources):
        missing = [pattern for pattern in source.patterns if not any(directory.glob(pattern))]
        if 0 < len(missing) < len(source.patterns):
            raise BadInputError(
                f"The copy of {entry.name} in {directory} is missing {', '.join(missing)}; expected "
                f"{len(source.patterns)} files, found {len(source.patterns) - len(missing)}. Add the missing files or "
                "remove the copy."
            )


def _decode_into_cache(
    entry: DatasetEntry, dataset_files: DatasetFiles, image_size: int | None, log: Callable[[str], None]
) -> Path:
    info = describe_builtin_dataset(entry, image_size)
    _, height, width = info.input_shape

    def build(directory: Path) -> None:
        log(f"Decoding {entry.name} into the cache")
        images = _validate_builtin_images(entry, dataset_files.source.read(dataset_files.paths), dataset_files.paths)
        store_images(directory, images, (height, width), info)

    source = dataset_files.paths[0] if dataset_files.paths else entry.name
    return ensure_cache_entry(source, compute_file_fingerprint(dataset_files.paths), [entry.name, image_size], build)


def _validate_builtin_images(entry: DatasetEntry, images: Images, paths: list[Path]) -> Images:
    """Raise BadInputError unless `images` has the class counts and image size of `entry`, and return the images.

    Checksums cannot be used here, because a valid copy of the dataset may have any checksum.
    """
    error_prefix = f"The files in {paths[0].parent if paths else 'the package'} are not {entry.name}"
    counts = Counter(zip(images.splits, map(int, images.labels), strict=True))
    expected_counts = {
        (split, label): count for split, count in entry.per_class.items() for label in range(entry.outputs)
    }
    if len(images.classes) != entry.outputs or (expected_counts and counts != expected_counts):
        expected_sizes = " and ".join(f"{count * entry.outputs:,} {split}" for split, count in entry.per_class.items())
        mismatches = [
            f" (class {label} has {counts[split, label]:,} {split} images)"
            for (split, label), count in expected_counts.items()
            if counts[split, label] != count
        ]
        raise BadInputError(
            f"{error_prefix}: they contain {len(images.labels):,} images in {len(images.classes)} classes, expected "
            f"{expected_sizes} images in {entry.outputs} balanced classes{next(iter(mismatches), '')}. Replace them, "
            "or pass them as --dataset PATH."
        )
    items = iter(images.items)
    sample = list(itertools.islice(items, _SHAPE_SAMPLE_SIZE))
    image_size = infer_image_size(sample)
    if image_size != entry.shape[1:]:
        raise BadInputError(
            f"{error_prefix}: expected images of {entry.shape[1]} x {entry.shape[2]} pixels; the size inferred from "
            f"the first {len(sample)} images is {image_size[0]} x {image_size[1]}. Replace the files."
        )
    return replace(images, items=itertools.chain(sample, items))


def compute_cache_bytes() -> int:
    total_bytes = 0
    for path in [*cache.list_cached_files(), *_list_all_downloads()]:
        with suppress(FileNotFoundError):  # Another process may have removed or renamed `path`.
            total_bytes += path.stat().st_size
    return total_bytes


def clear_cache() -> int:
    """Remove all downloads and unused decoded datasets, and return the number of datasets still in use."""
    try:
        for path in _list_all_downloads():
            path.unlink(missing_ok=True)
        return cache.clear_unused_entries()
    except OSError as error:
        raise BadInputError(f"Cannot clear {get_cache_directory()}: {error.strerror}. Make it writable.") from error


def _list_all_downloads() -> set[Path]:
    return {path for entry in get_dataset_registry().values() for path in list_downloaded_files(entry)}
