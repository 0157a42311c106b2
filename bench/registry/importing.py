"""Importing model code from a registry file, a user's file or a git checkout, and hashing its source."""

import ast
import hashlib
import importlib
import importlib.util
import multiprocessing
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from bench.config.specs import Checkout, compute_digest
from bench.device import preserve_rng_state, preserve_torch_settings
from bench.errors import BadInputError, ModelError, format_error, format_truncated_list
from bench.registry.entries import ModelEntry

_HARNESS_PACKAGE = "bench"
_STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib")).resolve()

_USER_MODULE_PREFIX = "_bench_user_"  # The prefix of the module name under which a user's file or package is imported.
_sibling_modules: list[str] = []  # The modules that the last user file imported from its own directories.

_DOCSTRING_NODE_TYPES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def is_project_path(root: Path | str, path: Path | str) -> bool:
    """Return whether `path` is under `root`, excluding the files of a virtual environment inside `root`."""
    return Path(path).resolve().is_relative_to(root) and not is_installed_path(path)


def is_installed_path(path: Path | str) -> bool:
    resolved = Path(path).resolve()
    return bool({"site-packages", "dist-packages"} & set(resolved.parts)) or resolved.is_relative_to(_STDLIB_DIRECTORY)


def to_checkout_path(checkout: Checkout, path: Path | str) -> Path:
    """Return the path in `checkout` that corresponds to the working tree's `path`."""
    return checkout.directory / Path(path).resolve().relative_to(checkout.root)


@cache
def activate_checkout(checkout: Checkout) -> None:
    """Make this process resolve the project's modules and relative paths in `checkout`."""
    checkout_entries = [
        str(to_checkout_path(checkout, entry)) for entry in sys.path if is_project_path(checkout.root, entry)
    ]
    external_entries = [entry for entry in sys.path if not is_project_path(checkout.root, entry)]
    # The checkout's root and its src directory take precedence over an installed copy of the project.
    sys.path[:] = [*checkout_entries, checkout.directory, str(Path(checkout.directory, "src")), *external_entries]
    if is_project_path(checkout.root, Path.cwd()):
        to_checkout_path(checkout, Path.cwd()).mkdir(parents=True, exist_ok=True)
        os.chdir(to_checkout_path(checkout, Path.cwd()))


def check_no_working_tree_imports(checkout: Checkout) -> None:
    """Raise BadInputError if a project module was imported from the working tree instead of `checkout`.

    An import hook can bypass `sys.path`, and the working tree would then be compared with itself.
    """
    # A virtual environment inside the repository has thousands of loaded modules, so resolve each directory only once.
    is_project_directory = cache(partial(is_project_path, checkout.root))

    def is_project_file(file: str) -> bool:
        if os.path.islink(file):  # noqa: PTH114 (pathlib is several times slower)
            return is_project_path(checkout.root, file)
        return is_project_directory(file.rpartition(os.sep)[0])

    for name, module in list(sys.modules.items()):
        # Read `__dict__` directly, because any attribute access on a lazy module can trigger an import.
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_in_working_tree = file.startswith(checkout.root + os.sep) and not file.startswith(
            checkout.directory + os.sep
        )
        if is_in_working_tree and not is_harness_module(name) and is_project_file(file):
            raise BadInputError(
                f"{name} is imported from the working tree, not from {checkout.name}: "
                f"got {file}, expected a file in {checkout.directory}. "
                "Add the directory that contains its package to PYTHONPATH."
            )


def is_harness_module(module_name: str) -> bool:
    return module_name.partition(".")[0] in (_HARNESS_PACKAGE, "__main__", "__mp_main__") or module_name.startswith(
        "_bench_"
    )


class HarnessModuleSwapper:
    """Keeps a checkout's `bench` package separate from the worker's, when this project benchmarks itself."""

    def __init__(self) -> None:
        self.worker_modules = {
            name: module for name, module in sys.modules.items() if name.partition(".")[0] == _HARNESS_PACKAGE
        }
        self.checkout_modules: dict[str, ModuleType] = {}

    @contextmanager
    def use_checkout_modules(self) -> Iterator[None]:
        """Resolve `bench` imports to the checkout's modules inside the context, and restore the worker's on exit."""
        for name in self.worker_modules:
            del sys.modules[name]
        sys.modules.update(self.checkout_modules)
        try:
            yield
        finally:
            self.checkout_modules = {name: sys.modules[name] for name in self.worker_modules if name in sys.modules}
            sys.modules.update(self.worker_modules)


class _ModelPathEntry(str):
    """Marks an entry of `sys.path` that was added for a user's model file."""


def import_file(path: Path, name: str) -> ModuleType:
    module = ModuleType(name)
    module.__file__ = str(path)
    module.__spec__ = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module  # dataclasses and torch.compile look up a class's module in sys.modules.
    # Bypass the loader, because its bytecode cache does not detect an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def load_entry_from_file(path: Path, builder_name: str) -> ModelEntry:
    module, files = import_user_file(path)
    return replace(_find_model_entry(module, builder_name, path.stem, path), files=files)


def load_entry_from_module(module_name: str, builder_name: str) -> ModelEntry:
    with _isolate_import(module_name):
        module = importlib.import_module(module_name)
    return _find_model_entry(module, builder_name, builder_name, module_name)


def find_project_module_file(module_name: str) -> Path | None:
    """Return the file of `module_name` without importing it, or None if it belongs to an installed package."""
    top_level_name, *submodule_names = module_name.split(".")
    module_spec = importlib.util.find_spec(top_level_name) or PathFinder.find_spec(top_level_name, [str(Path.cwd())])
    if module_spec and module_spec.origin and is_installed_path(module_spec.origin):
        return None
    for part in submodule_names:
        search_dirs = list(module_spec.submodule_search_locations or []) if module_spec else []
        module_spec = PathFinder.find_spec(part, search_dirs)
    if not (module_spec and module_spec.origin):
        raise BadInputError(f"There is no module {module_name}. Install it, or specify its file: ./my_net.py:NAME.")
    return None if is_installed_path(module_spec.origin) else Path(module_spec.origin).absolute()


def _find_model_entry(module: ModuleType, name: str, model_name: str, location: Path | str) -> ModelEntry:
    entries = [entry for entry in vars(module).values() if isinstance(entry, ModelEntry)]
    builder: Any = getattr(module, name, None)
    if builder is None:
        builder = next((entry for entry in entries if entry.name == name), None)
    # Like a registry file, a user's file may define a ModelEntry with recipes.
    for entry in entries:
        if entry is builder or entry.build is builder:
            return entry
    if not callable(builder):
        defined_names = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type | FunctionType) and value.__module__ == module.__name__
        ]
        details = (
            f"it defines {format_truncated_list(defined_names, max_items=5) or 'none'}"
            if builder is None
            else f"got an object of type {type(builder).__name__}"
        )
        raise BadInputError(
            f"{location} has no function or class {name!r}; {details}. Specify the one that builds the model."
        )
    return ModelEntry(model_name, builder, f"from {Path(location).name}")


def import_user_file(path: Path) -> tuple[ModuleType, tuple[Path, ...]]:
    """Import `path`. Return the module and all source files that it loaded from its directory or package."""
    if not path.is_file():
        raise BadInputError(f"The file {path} does not exist. Specify FILE.py:NAME.")
    # Unload the modules of the previous import, so that this import reloads and lists all source files.
    alias = f"{_USER_MODULE_PREFIX}{compute_digest(str(path))}"
    for name in [*_sibling_modules, *(name for name in sys.modules if name.startswith(alias))]:
        sys.modules.pop(name, None)
    with _isolate_import(path):
        root = find_import_root(path)
        directories = list(dict.fromkeys([path.parent, root]))
        # Replace the previous file's sys.path entries. The new entries go last, so that they shadow no library.
        sys.path[:] = [entry for entry in sys.path if not isinstance(entry, _ModelPathEntry)]
        sys.path += map(_ModelPathEntry, directories)
        caller_modules = {
            name: sys.modules.pop(name) for name in _find_modules_under(directories) if not is_harness_module(name)
        }
        existing_names = set(sys.modules)
        try:
            module = _import_under_alias(path, root, alias)
        finally:
            imported_files = {
                name: file for name, file in _find_modules_under(directories).items() if name not in existing_names
            }
            _sibling_modules[:] = [
                name for name in imported_files if name not in caller_modules and not is_harness_module(name)
            ]
            sys.modules.update(caller_modules)
    return module, (path, *sorted(filter(Path.is_file, set(imported_files.values()) - {path})))


def find_import_root(path: Path) -> Path:
    """Return the directory that contains the outermost package of `path`, or its parent if it is in no package."""
    depths = [0]
    while (path.parents[depths[0]] / "__init__.py").is_file():
        depths[0] += 1
    directory_names = [directory.name for directory in path.parents]
    for node in _parse_import_statements(path):
        if isinstance(node, ast.ImportFrom) and node.level:
            depths.append(node.level)
            continue
        top_level_name = (node.module or "" if isinstance(node, ast.ImportFrom) else node.names[0].name).partition(".")[
            0
        ]
        if top_level_name in directory_names:  # A namespace package has no __init__.py.
            depths.append(directory_names.index(top_level_name) + 1)
    return path.parents[max(depths)]


def _parse_import_statements(path: Path) -> list[ast.Import | ast.ImportFrom]:
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _import_under_alias(path: Path, root: Path, alias: str) -> ModuleType:
    if not any(getattr(node, "level", 0) for node in _parse_import_statements(path)):
        return import_file(path, alias)
    # Import the package under `alias`, because its own name, such as `models`, may already be in sys.modules.
    parent = ModuleSpec(alias, None, is_package=True)
    parent.submodule_search_locations = [str(root)]
    sys.modules[alias] = importlib.util.module_from_spec(parent)
    parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
    return importlib.import_module(".".join([alias, *parts]))


def _find_modules_under(directories: list[Path]) -> dict[str, Path]:
    """Return the file of each module imported from `directories`, excluding virtual environments inside them."""
    files_by_module = {}
    for name, module in list(sys.modules.items()):
        # Read `__dict__` directly, because any attribute access on a lazy module can trigger an import.
        attributes = getattr(module, "__dict__", {})
        file = str(attributes.get("__file__") or next(iter(_get_namespace_directories(attributes)), ""))
        top_level_name = name.partition(".")[0]
        for directory in directories:
            prefix = (
                str(directory)
                if top_level_name.startswith(_USER_MODULE_PREFIX)
                else f"{directory}{os.sep}{top_level_name}"
            )
            if (file in (prefix, f"{prefix}.py") or file.startswith(prefix + os.sep)) and not is_installed_path(file):
                files_by_module[name] = Path(file)
    return files_by_module


def _get_namespace_directories(attributes: dict[str, Any]) -> list[str]:
    """Return the directories of a namespace package, given its module `attributes`.

    Iterating over `__path__` would look up the parent package, which may have been unloaded.
    """
    return list(getattr(attributes.get("__path__"), "_path", []))


@contextmanager
def _isolate_import(source: Path | str) -> Iterator[None]:
    """Restore torch's settings, the RNG state and the caller's environment variables after importing `source`.

    Raise ModelError if the import fails.
    """
    saved_environ = dict(os.environ)
    try:
        with preserve_torch_settings(), preserve_rng_state():
            yield
    except (Exception, SystemExit) as error:
        raise ModelError(f"{source} cannot be imported: {format_error(error)}") from error
    finally:
        # In the main process, a changed variable would be inherited by the workers of every model. A worker runs
        # only this model, which may need the variable.
        if multiprocessing.parent_process() is None and os.environ != saved_environ:
            os.environ.clear()
            os.environ.update(saved_environ)


def compute_code_digest(entry: ModelEntry) -> str:
    return compute_digest([_hash_file_bytes(path) for path in entry.files])


def compute_syntax_digest(entry: ModelEntry) -> str:
    """Return a digest of the files of `entry` that ignores comments, docstrings and formatting."""
    return compute_digest(
        [_normalize_source(path) if path.suffix == ".py" else _hash_file_bytes(path) for path in entry.files]
    )


def _hash_file_bytes(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _normalize_source(path: Path) -> str:
    """Return the source code at `path` without comments, docstrings or its original formatting."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, _DOCSTRING_NODE_TYPES) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)  # The output of ast.dump differs between Python versions.
