"""Resolve names to entries from the registry, the model zoos, a user's file or module, or a Python object."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from bench.config.options import ModelReference
from bench.config.specs import GRADIENT_BOOSTING_NAME, ModelSpec
from bench.errors import BadInputError, BenchError, ModelError, format_error, make_unknown_name_error
from bench.registry.entries import DatasetEntry, ModelEntry
from bench.registry.importing import (
    activate_checkout,
    check_no_working_tree_imports,
    find_project_module_file,
    import_file,
    load_entry_from_file,
    load_entry_from_module,
)

_PYTHON_SOURCE = "python"  # The source prefix in the reference of a Python object.
_ZOOS = ("timm", "torchvision")


@cache
def get_model_registry() -> dict[str, ModelEntry]:
    return {
        name: replace(entry, files=(path,))
        for name, (entry, path) in _load_registry_entries("models", ModelEntry).items()
    }


@cache
def get_dataset_registry() -> dict[str, DatasetEntry]:
    return {name: entry for name, (entry, _) in _load_registry_entries("datasets", DatasetEntry).items()}


def _load_registry_entries[Entry: (ModelEntry, DatasetEntry)](
    directory_name: str, entry_type: type[Entry]
) -> dict[str, tuple[Entry, Path]]:
    package_directory = Path(__file__).parents[1]
    # `directory_name` is inside `package_directory` in a wheel, and is its sibling in a source checkout.
    directory = (
        package_directory / directory_name
        if (package_directory / directory_name).is_dir()
        else package_directory.parent / directory_name
    )
    entries: dict[str, tuple[Entry, Path]] = {}
    for path in sorted(directory.glob("[!_.]*.py")):
        module = import_file(path, f"_bench_{directory_name}_{path.stem}")
        for entry in vars(module).values():
            if not isinstance(entry, entry_type):
                continue
            if entry.name in entries:
                raise BenchError(
                    f"{path} defines {entry.name!r}, which is already registered by {entries[entry.name][1]}; "
                    "expected a unique `name`."
                )
            entries[entry.name] = entry, path
    return entries


def resolve_model_spec(model: ModelReference, pretrained: bool = False) -> ModelSpec:
    """Convert the user's `model` argument to a `ModelSpec` that can be sent to a worker."""
    if callable(model):
        return _make_callable_spec(model)
    source, builder_name = _split_reference(model)
    if source == "timm" and pretrained:
        return ModelSpec(f"{model}+pretrained", model, pretrained=True)
    if source in _ZOOS:
        return ModelSpec(model, model)
    if model.endswith(".py"):
        return _make_file_spec(model, "build")
    if source.endswith(".py"):
        return _make_file_spec(source, builder_name)
    if source != _PYTHON_SOURCE and all(part.isidentifier() for part in source.split(".")):
        return _make_module_spec(source, builder_name)
    name = _get_registered_model(model).name
    return ModelSpec(name, name)


def _split_reference(reference: str) -> tuple[str, str]:
    """Split `reference` into its source and model name.

    Both a zoo model's name, as in timm:hf-hub:ORG/NAME, and a file path may contain a colon.
    """
    source, _, name = reference.partition(":") if reference.partition(":")[0] in _ZOOS else reference.rpartition(":")
    return source, name


def _make_callable_spec(function: Callable[..., Any]) -> ModelSpec:
    if isinstance(function, nn.Module):
        function = getattr(function, "_orig_mod", function)  # Unwrap a torch.compile wrapper.
    unwrapped = getattr(function, "func", function)  # Unwrap a functools.partial.
    name = getattr(unwrapped, "__name__", type(unwrapped).__name__).strip("<>")
    try:
        return ModelSpec(name, f"{_PYTHON_SOURCE}:{name}", factory=cloudpickle.dumps(_wrap_with_hooks(function)))
    except Exception as error:
        raise BadInputError(
            f"The model {name} cannot be pickled for a worker process: {format_error(error)}. "
            "Pass a picklable function, class or nn.Module, or FILE.py:NAME."
        ) from error


def _make_file_spec(file: str, builder_name: str) -> ModelSpec:
    path = Path(file).expanduser().absolute()
    stem = path.parent.name if path.stem == "__init__" else path.stem
    return ModelSpec(stem if builder_name == "build" else f"{stem}.{builder_name}", f"{path}:{builder_name}")


def _make_module_spec(module: str, builder_name: str) -> ModelSpec:
    """Return the spec for `builder_name` in `module`.

    A project module is referenced by its file, so that its code can be hashed, sent to a cluster and found in a commit.
    """
    if file := find_project_module_file(module):
        return _make_file_spec(str(file), builder_name)
    return ModelSpec(f"{module.rpartition('.')[2]}.{builder_name}", f"{module}:{builder_name}")


def _get_registered_model(name: str) -> ModelEntry:
    if name.lower() == GRADIENT_BOOSTING_NAME:
        raise BadInputError(
            f"Expected a PyTorch model; got {name!r}, which is not a neural network. Only `run` and `predict` take it."
        )
    if name.lower() not in get_model_registry():
        hint = "Also: timm:NAME, torchvision:NAME, ./my_net.py:NAME or MODULE:NAME."
        raise make_unknown_name_error("model", name, [*get_model_registry(), GRADIENT_BOOSTING_NAME], hint)
    return get_model_registry()[name.lower()]


def is_python_object(spec: ModelSpec) -> bool:
    return spec.reference.startswith(f"{_PYTHON_SOURCE}:")


def is_user_model(spec: ModelSpec) -> bool:
    """Return whether `spec` refers to user code, as opposed to a registry or zoo model."""
    return _split_reference(spec.reference)[0] not in ("", *_ZOOS)


def get_isolation_key(spec: ModelSpec) -> str:
    """Return a key that must be equal for models to share a process, since user code can modify process state."""
    return spec.name if is_user_model(spec) else ""


def get_model_file(spec: ModelSpec) -> Path | None:
    file = spec.reference.rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def replace_model_file(spec: ModelSpec, file: Path) -> ModelSpec:
    """Return `spec` with its source file replaced by `file`, a copy of that file."""
    builder_name = spec.reference.rpartition(":")[2]
    return replace(spec, reference=f"{file}:{builder_name}")


def load_model_entry(spec: ModelSpec) -> ModelEntry:
    if spec.checkout:
        activate_checkout(spec.checkout)
    entry = _resolve_model_entry(spec)
    if spec.checkout:
        check_no_working_tree_imports(spec.checkout)
    if isinstance(entry.build, nn.Module):
        entry = replace(entry, build=_make_copy_builder(entry.build))
    if (spec.weights or spec.normalization) and not is_user_model(spec):
        entry = replace(entry, recipes={}, bands={})  # `recipes` and `bands` assume training from scratch.
    return replace(entry, pretrained_inputs=spec.normalization or entry.pretrained_inputs)


def _resolve_model_entry(spec: ModelSpec) -> ModelEntry:
    source, name = _split_reference(spec.reference)
    if spec.factory:
        return ModelEntry(spec.name, _unpickle_builder(spec.name, spec.factory), "from Python")
    if path := get_model_file(spec):
        return load_entry_from_file(path, name)
    if source in _ZOOS:
        from bench.registry import zoo

        # External weights match only the zoo's unmodified architecture.
        unmodified = spec.weights is not None and not spec.weights.is_checkpoint
        return (
            zoo.create_timm_entry(name, spec.pretrained, unmodified)
            if source == "timm"
            else zoo.create_torchvision_entry(name, unmodified)
        )
    return load_entry_from_module(source, name) if source else _get_registered_model(spec.reference)


def _unpickle_builder(name: str, pickled_builder: bytes) -> Callable[..., Any]:
    try:
        return cloudpickle.loads(pickled_builder)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"{name} cannot be imported: {format_error(error)}") from error


def _make_copy_builder(model: nn.Module) -> Callable[[], nn.Module]:
    def copy_model() -> nn.Module:
        try:  # Unlike deepcopy, cloudpickle rebinds a hook's closure to the copy.
            return cloudpickle.loads(cloudpickle.dumps(_wrap_with_hooks(model))).cpu()
        except Exception:  # For example, a TorchScript module cannot be pickled.
            return copy.deepcopy(_wrap_with_hooks(model)).cpu()

    return copy_model


def _wrap_with_hooks(model: Any) -> Any:
    return _ModuleWithHooks(model) if isinstance(model, nn.Module) else model


class _ModuleWithHooks:
    """A wrapper that unpickles or copies as the wrapped module, preserving the parameter hooks that torch drops."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __reduce__(self) -> tuple[Callable[..., nn.Module], tuple[object, ...]]:
        hooks = [
            (list((weight._backward_hooks or {}).values()), list((weight._post_accumulate_grad_hooks or {}).values()))
            for weight in self.model.parameters()
        ]
        return _register_hooks, (self.model, hooks)


def _register_hooks(model: nn.Module, hooks: list[tuple[list[Any], list[Any]]]) -> nn.Module:
    for weight, (gradient_hooks, accumulation_hooks) in zip(model.parameters(), hooks, strict=True):
        for hook in gradient_hooks:
            weight.register_hook(hook)
        for hook in accumulation_hooks:
            weight.register_post_accumulate_grad_hook(hook)
    return model
