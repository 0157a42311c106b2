"""The cache of decoded datasets. An entry is built once, validated before each use, and removed when stale."""

import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from bench.config.specs import compute_digest
from bench.errors import BadInputError
from bench.storage.serialization import from_json, to_dict, to_json

MANIFEST_FILENAME = "manifest.json"
_CACHE_VERSION = 6  # Increment _CACHE_VERSION when the content or format of the decoded files changes.
_MAX_UNUSED_SECONDS = 30 * 86_400
# BENCH_CACHE_DIR may contain user files, so only paths that match _ENTRY_NAME_PATTERN are ever removed.
_DIGEST_PATTERN = "[0-9a-f]{16}"
_SUFFIX_PATTERN = r"\.(partial|lock|[0-9a-f]{32}\.lease)"
_ENTRY_NAME_PATTERN = re.compile(
    f"{_DIGEST_PATTERN}-{_DIGEST_PATTERN}({_SUFFIX_PATTERN})?|{_DIGEST_PATTERN}{_SUFFIX_PATTERN}"
)


@dataclass(frozen=True)
class _FileMetadata:
    size: int
    modified_ns: int
    sha256: str


@dataclass(frozen=True)
class _Manifest:
    source: str
    stamp: str  # Fingerprint of the source data and the cache version.
    files: dict[str, _FileMetadata]


def get_cache_directory() -> Path:
    configured_directory = os.environ.get("BENCH_CACHE_DIR")
    return Path(configured_directory or user_cache_path("mlp-cnn-bench")).absolute()


def _get_entries_directory() -> Path:
    return get_cache_directory() / "data"


def compute_file_fingerprint(paths: Iterable[Path | str]) -> str:
    """Return a digest of the metadata of `paths` that changes whenever one of the files changes.

    It includes the ctime, to detect a file that was replaced by a copy with the same mtime.
    """
    file_stats = []
    for path in paths:
        stat = os.stat(path)  # noqa: PTH116 (pathlib is twice as slow on a large directory)
        file_stats.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return compute_digest(file_stats)


def ensure_cache_entry(
    source: Path | str, fingerprint: str, read_options: object, build: Callable[[Path], None]
) -> Path:
    """Return the cache directory for `source`, calling `build` to populate it if it is missing or corrupt.

    The entry is keyed by `source`, its `fingerprint` and `read_options`. It is built once, even when several processes
    request it concurrently. Reading a valid entry needs no write permission.
    """
    fingerprint = compute_digest(_CACHE_VERSION, fingerprint)
    entry = _get_entries_directory() / f"{compute_digest(source, read_options)}-{fingerprint}"
    if not _is_valid_entry(entry):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _create_build_lock(entry):
                if not _is_valid_entry(entry):  # Another process may have built `entry` before the lock was acquired.
                    _remove_stale_entries(str(source), fingerprint)
                    _build_entry(entry, str(source), fingerprint, build)
        except OSError as error:
            raise BadInputError(
                f"Cannot decode the data into {entry.parent}: {error}. Free some disk space, or set "
                "BENCH_CACHE_DIR to another directory."
            ) from error
    with suppress(OSError):
        os.utime(entry)  # The mtime records the last use of the entry.
    return entry


@contextmanager
def lease_cache_entries(entries: Iterable[Path]) -> Iterator[None]:
    """Prevent all processes from removing `entries` while the context is active.

    The operating system releases a lease when its process exits.
    """
    with ExitStack() as leases:
        for entry in entries:
            lease = entry.with_name(f"{entry.name}.{uuid.uuid4().hex}.lease")
            with suppress(OSError):  # Creating `lease` fails if the cache directory is read-only.
                lock = FileLock(lease).acquire()
                leases.callback(lease.unlink, missing_ok=True)
                leases.push(lock)
        yield


def list_cached_files() -> list[Path]:
    files: list[Path] = []
    for directory in filter(Path.is_dir, _list_managed_paths()):
        with suppress(FileNotFoundError):  # Another process may have removed or renamed `directory`.
            files += directory.iterdir()
    return files


def clear_unused_entries() -> int:
    """Remove every cache entry that is not in use, and return the number of remaining entries."""
    return sum(not _remove_entry_if_unused(entry) for entry in _list_entries())


def _build_entry(entry: Path, source: str, fingerprint: str, build: Callable[[Path], None]) -> None:
    partial_directory = entry.with_suffix(".partial")
    for leftover in (entry, partial_directory):
        shutil.rmtree(leftover, ignore_errors=True)
    partial_directory.mkdir()
    try:
        build(partial_directory)
        files = {path.name: _compute_file_metadata(path) for path in partial_directory.iterdir()}
        (partial_directory / MANIFEST_FILENAME).write_text(to_json(to_dict(_Manifest(source, fingerprint, files))))
        partial_directory.rename(entry)
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)


def _compute_file_metadata(path: Path) -> _FileMetadata:
    stat = path.stat()
    with path.open("rb") as file:
        return _FileMetadata(stat.st_size, stat.st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest())


def _read_manifest(entry: Path) -> _Manifest | None:
    try:
        return from_json(_Manifest, (entry / MANIFEST_FILENAME).read_bytes())
    except (OSError, ValueError):
        return None


def _is_valid_entry(entry: Path) -> bool:
    manifest = _read_manifest(entry)
    return manifest is not None and all(_is_file_unchanged(entry / name, file) for name, file in manifest.files.items())


def _is_file_unchanged(path: Path, expected: _FileMetadata) -> bool:
    try:
        stat = path.stat()
        if stat.st_size != expected.size:
            return False
        # An entry can be 200 GB, so hash the file only if a write or a copy has changed its mtime.
        return stat.st_mtime_ns == expected.modified_ns or _compute_file_metadata(path).sha256 == expected.sha256
    except OSError:
        return False


def _remove_stale_entries(source: str, fingerprint: str) -> None:
    """Remove stale entries before the entry for `source` with `fingerprint` is added."""
    for entry in _list_entries():
        with suppress(OSError):  # `entry` may belong to another user, or another process may have removed it.
            if _is_stale_entry(entry, source, fingerprint):
                _remove_entry_if_unused(entry)


def _is_stale_entry(entry: Path, source: str, fingerprint: str) -> bool:
    manifest = _read_manifest(entry)
    if manifest is None:  # The entry is corrupt, or its build was killed.
        return True
    is_superseded = manifest.source == source and manifest.stamp != fingerprint
    is_source_missing = Path(manifest.source).is_absolute() and not Path(manifest.source).exists()
    is_expired = time.time() - entry.stat().st_mtime > _MAX_UNUSED_SECONDS
    return is_superseded or is_source_missing or is_expired


def _remove_entry_if_unused(entry: Path) -> bool:
    """Remove `entry` unless it is leased or being built, and return whether it was removed."""
    leases = list(entry.parent.glob(f"{entry.name}.*.lease"))
    locks = [_create_build_lock(entry), *map(FileLock, leases)]
    with ExitStack() as acquired_locks:
        try:
            for lock in locks:
                acquired_locks.enter_context(lock.acquire(blocking=False))
        except Timeout:
            return False
        for directory in (entry, entry.with_suffix(".partial")):
            if directory.exists():
                shutil.rmtree(directory)
    for lock in locks:
        Path(lock.lock_file).unlink(missing_ok=True)
    return True


def _create_build_lock(entry: Path) -> FileLock:
    return FileLock(entry.with_suffix(".lock"))


def _list_managed_paths() -> list[Path]:
    return [path for path in _get_entries_directory().glob("*") if _ENTRY_NAME_PATTERN.fullmatch(path.name)]


def _list_entries() -> set[Path]:
    """Return all entry paths, including those for which only a lock, a lease or a partial build exists."""
    return {path.with_name(path.name.partition(".")[0]) for path in _list_managed_paths()}
