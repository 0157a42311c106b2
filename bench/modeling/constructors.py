"""Reading the signature of a model's constructor, and passing each argument by parameter name."""

import dataclasses
import inspect
import sys
import typing
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from math import prod
from typing import Any, NamedTuple

from bench.config.specs import is_image_shape
from bench.device import is_out_of_memory, preserve_rng_state
from bench.errors import BenchError, format_error

Builder = Callable[..., Any]
CONFIG_PARAMETER_NAMES = ("config", "cfg", "conf", "args", "opt", "opts", "params", "hparams")
VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_SIGNATURE_OPTIONS: dict[str, Any] = {}

DEFAULT_NUM_OUTPUTS = 100
NUMERIC_INPUTS_PARAMETER = "number_inputs"  # The builder parameter for the indices of a table's numeric inputs.
_RENAMING_HINT = "A parameter gets the sample's shape if it is named `input_shape`, and the output count as `outputs`."

Shape = tuple[int, ...]
FieldValues = dict[str, Any]  # Builder arguments by field path, such as `depth` or `config.width`.
# Format.FORWARDREF prevents a NameError in `inspect.signature` for a type that is imported only under TYPE_CHECKING.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


class BuilderSignature(NamedTuple):
    builder: Builder
    parameters: dict[str, Parameter]  # The builder's parameters by name, excluding *args and **kwargs.
    configs: dict[str, "BuilderSignature"]  # The signature of each config object, by parameter name.
    accepts_kwargs: bool  # Whether the builder has a **kwargs parameter.

    def list_fields(self) -> dict[str, Parameter]:
        """Return the parameters, keyed by the paths that --set uses, such as `depth` and `config.width`."""
        fields = {name: parameter for name, parameter in self.parameters.items() if name not in self.configs}
        for name, config in self.configs.items():
            fields |= {f"{name}.{path}": parameter for path, parameter in config.list_fields().items()}
        return fields

    def has_field(self, path: str) -> bool:
        name, _, subpath = path.partition(".")
        if not subpath:
            return name in self.parameters
        config = self.configs.get(name)
        return config is not None and (config.accepts_kwargs or config.has_field(subpath))


def read_signature(builder: Builder) -> BuilderSignature:
    function, parameters = _find_parameters(builder)
    named_parameters = {parameter.name: parameter for parameter in parameters if parameter.kind not in VARIADIC_KINDS}
    namespace = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    factories = {
        name: _find_config_factory(builder, parameter, namespace) for name, parameter in named_parameters.items()
    }
    configs = {name: read_signature(factory) for name, factory in factories.items() if factory}
    accepts_kwargs = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    return BuilderSignature(builder, named_parameters, configs, accepts_kwargs)


def _find_parameters(builder: Builder) -> tuple[Builder, list[Parameter]]:
    """Return the function that declares the parameters of `builder`, and those parameters.

    For a class that only forwards `*args` and `**kwargs`, this is the first base class initializer that names them.
    """
    if inspect.isclass(builder) and not hasattr(builder, "model_fields"):  # A pydantic class has its own signature.
        for base_class in builder.__mro__:
            initializer = base_class.__init__  # type: ignore[misc]
            parameters = list(inspect.signature(initializer, **_SIGNATURE_OPTIONS).parameters.values())[1:]
            if not parameters or any(parameter.kind not in VARIADIC_KINDS for parameter in parameters):
                return initializer, parameters
        return builder, []
    return builder, list(inspect.signature(builder, **_SIGNATURE_OPTIONS).parameters.values())


def _find_config_factory(builder: Builder, parameter: Parameter, namespace: dict[str, Any]) -> Builder | None:
    """Return the callable that creates the config object for `parameter`, or None if it takes no config object."""
    default = parameter.default
    if dataclasses.is_dataclass(default) and not isinstance(default, type):
        values = {field.name: getattr(default, field.name) for field in dataclasses.fields(default) if field.init}
        return partial(type(default), **values)
    has_config_name = parameter.name in CONFIG_PARAMETER_NAMES
    is_required = default is parameter.empty
    if not (is_required or (has_config_name and default is None)):
        return None
    annotated_type = _resolve_annotation(parameter.annotation, namespace)
    if dataclasses.is_dataclass(annotated_type) or hasattr(annotated_type, "model_fields"):
        return annotated_type
    if not has_config_name:
        return None
    if annotated_type not in (None, Any, Namespace):
        return annotated_type if annotated_type.__module__ not in ("builtins", "typing", "collections.abc") else None
    candidates = {
        name: value
        for name, value in namespace.items()
        if inspect.isclass(value) and dataclasses.is_dataclass(value) and name.endswith(("Config", "Args"))
    }
    if len(candidates) == 1 and annotated_type is None:
        return next(iter(candidates.values()))
    return candidates.get(f"{getattr(builder, '__name__', '')}Config", _create_namespace if is_required else None)


def _resolve_annotation(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Return the class in `annotation` without `| None`, or None if the annotation is missing or unresolvable."""
    if isinstance(annotation, str):
        with suppress(Exception):
            annotation = eval(annotation, namespace)  # Evaluate one annotation as typing.get_type_hints does.
    classes = [member for member in typing.get_args(annotation) if member is not type(None)]
    if type(None) in typing.get_args(annotation) and len(classes) == 1:
        annotation = classes[0]
    annotation = typing.get_origin(annotation) or annotation
    return annotation if inspect.isclass(annotation) and annotation is not Parameter.empty else None


class _ConfigNamespace(Namespace):
    """A substitute for a config object of unknown type, with only the fields passed through --set."""

    def __getattr__(self, name: str) -> Any:
        raise MissingFieldError(name)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class MissingFieldError(AttributeError):
    """A builder read a config field that was not passed through --set."""


def _create_namespace(**fields: Any) -> Namespace:
    return _ConfigNamespace(**fields)


class _ParameterNames(frozenset[str]):
    """A set of names that ignores case and underscores, so that `n_classes` also matches `nClasses`."""

    def __contains__(self, name: object) -> bool:
        return any(str(name).replace("_", "").lower() == member.replace("_", "") for member in self)


# Parameter names for the output count, in order of precedence. If a builder has both `num_classes` and `out_dim`, then
# `out_dim` is an internal width.
_OUTPUT_NAMES = (
    _ParameterNames({"outputs"}),
    _ParameterNames({"num_classes", "n_classes", "nb_classes", "num_class", "n_class", "classes", "num_labels"}),
    _ParameterNames(
        {
            "num_outputs",
            "n_outputs",
            "out_features",
            "output_dim",
            "out_dim",
            "output_size",
            "n_out",
            "d_out",
            "dim_out",
        }
    ),
)
_SHAPE_NAMES = _ParameterNames({"input_shape", "in_shape"})
_CHANNEL_NAMES = _ParameterNames(
    {
        *("in_channels", "in_channel", "in_chans", "in_chs", "in_ch", "in_c"),
        *("input_channels", "num_input_channels", "image_channels", "img_channels"),
    }
)
_IMAGE_SIZE_NAMES = _ParameterNames({"img_size", "image_size"})
_FEATURE_NAMES = _ParameterNames(
    {"in_features", "num_inputs", "n_inputs", "input_dim", "in_dim", "input_size", "n_in", "d_in", "dim_in"}
)
# A parameter named in `_AMBIGUOUS_CHANNELS` or `_AMBIGUOUS_FEATURES` is either an input dimension or the width of a
# hidden layer. `_resolve_ambiguity` determines which by building and running the model.
_AMBIGUOUS_CHANNELS = _ParameterNames({"channels", "n_channels", "num_channels", "nc"})
_AMBIGUOUS_FEATURES = _ParameterNames({"n_features", "num_features"})
# Parameter names that, for an image, denote either the flattened input size or the image width.
_AMBIGUOUS_ON_IMAGES = _ParameterNames({"input_size", "input_dim", "in_dim"})


class ArgumentError(BenchError):
    """The builder's arguments are missing or ambiguous, or the builder raised an exception when called with them."""


def call_constructor(
    builder: Builder,
    input_shape: Shape,
    num_outputs: int,
    arguments: Mapping[str, Any],
    validate_forward: Callable[[Any], None] | None = None,
) -> Any:
    """Call `builder` with `arguments` and the values inferred from `input_shape` and `num_outputs`.

    If `num_outputs` is 0, the builder's default output count is used. `validate_forward` raises unless a model runs on
    samples of `input_shape`. It is None for example inputs, whose shape does not override any default.
    """
    signature = read_signature(builder)
    fields = {
        path: field for path, field in signature.list_fields().items() if not _is_overridden_by_parent(path, arguments)
    }
    output_fields = _find_output_fields(fields, arguments)
    values: FieldValues = {
        path: num_outputs or DEFAULT_NUM_OUTPUTS for path in output_fields if num_outputs or _is_required(fields[path])
    }
    ambiguous_fields = {}
    for path, parameter in fields.items():
        candidates = [] if path in arguments else _list_candidates(parameter, input_shape, bool(output_fields))
        if candidates and validate_forward and _is_ambiguous(parameter, input_shape):
            ambiguous_fields[path] = candidates
        if candidates and (
            _is_required(parameter) or (validate_forward and not _has_ambiguous_default(parameter, input_shape))
        ):
            values[path] = candidates[-1]
    values |= arguments
    _require_values(fields, values)

    def build_with_values(values: FieldValues) -> Any:
        if num_outputs and signature.accepts_kwargs and not output_fields:
            with suppress(TypeError):  # torchvision's builders accept `num_classes` only through **kwargs.
                return _call_with_sequences(signature, {"num_classes": num_outputs} | values)
        return _call_with_sequences(signature, values)

    def is_accepted(changes: FieldValues) -> bool:
        assert validate_forward is not None
        with preserve_rng_state(), suppress(Exception):
            validate_forward(build_with_values(values | changes))
            return True
        return False

    for path, candidates in ambiguous_fields.items():
        values |= _resolve_ambiguity(path, fields[path], candidates, is_accepted)
    try:
        return build_with_values(values)
    except MissingFieldError as error:
        path = f"{next(iter(signature.configs))}.{error}"
        raise ArgumentError(
            f"its config has no field `{error}`, but its constructor reads `{path}`. Pass --set {path}=VALUE."
        ) from None
    except Exception as error:
        if isinstance(error, BenchError) or is_out_of_memory(error):
            raise
        displayed_values = values | {path: _convert_sequences(value, list) for path, value in arguments.items()}
        formatted_arguments = (
            ", ".join(f"{path}={value!r}" for path, value in displayed_values.items()) or "no arguments"
        )
        hint = (
            f" {_RENAMING_HINT}"
            if isinstance(error, TypeError) and not any(path in _SHAPE_NAMES for path in values)
            else ""
        )
        raise ArgumentError(
            f"{format_error(error).rstrip('.')}. It was called with {formatted_arguments}.{hint}"
        ) from error


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty


def _is_overridden_by_parent(path: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether `path` is a field of a config object that `arguments` overrides as a whole."""
    return any(path.startswith(f"{name}.") for name in arguments)


def _find_output_fields(fields: Mapping[str, Parameter], arguments: Mapping[str, Any]) -> list[str]:
    """Return the paths of the fields that take the output count, in the builder and in each of its config objects."""
    paths = []
    for owner in dict.fromkeys(path.rpartition(".")[0] for path in fields):
        owner_paths = [path for path in fields if path.rpartition(".")[0] == owner]
        matches = next(
            filter(None, ([path for path in owner_paths if fields[path].name in names] for names in _OUTPUT_NAMES)), []
        )
        unset_paths = [path for path in matches if path not in arguments]
        if len(unset_paths) > 1:
            raise ArgumentError(
                f"both `{unset_paths[0]}` and `{unset_paths[1]}` may be its number of outputs; expected 1 such "
                f"parameter, got {len(unset_paths)}. Set each one that is not the output count, "
                f"as in --set {unset_paths[0]}=VALUE."
            )
        paths += unset_paths or matches
    return paths


def _list_candidates(parameter: Parameter, shape: Shape, takes_outputs: bool) -> list[object]:
    """Return the values that `shape` implies for `parameter`. The last is the most common meaning of its name."""
    name = parameter.name
    is_image = is_image_shape(shape)
    if name in _SHAPE_NAMES or (name == "shape" and takes_outputs):  # Otherwise `shape` may list the layer widths.
        return [shape]
    if (name in _CHANNEL_NAMES or name in _AMBIGUOUS_CHANNELS) and len(shape) > 1:
        return [shape[0]]
    if name in _IMAGE_SIZE_NAMES and is_image:
        return [shape[1] if shape[1] == shape[2] else shape[1:]]
    if name in _AMBIGUOUS_ON_IMAGES and is_image:
        return [shape[2], prod(shape)]
    return [prod(shape)] if name in _FEATURE_NAMES or name in _AMBIGUOUS_FEATURES else []


def _is_ambiguous(parameter: Parameter, shape: Shape) -> bool:
    name = parameter.name
    if name in _AMBIGUOUS_CHANNELS:
        return parameter.default not in (1, 3)
    is_ambiguous_on_images = name in _AMBIGUOUS_ON_IMAGES or (name in _FEATURE_NAMES and not _is_required(parameter))
    return name in _AMBIGUOUS_FEATURES or (len(shape) > 1 and is_ambiguous_on_images)


def _has_ambiguous_default(parameter: Parameter, shape: Shape) -> bool:
    return not _is_required(parameter) and _is_ambiguous(parameter, shape)


def _resolve_ambiguity(
    path: str, parameter: Parameter, candidates: list[Any], is_accepted: Callable[[FieldValues], bool]
) -> FieldValues:
    """Return the value for the ambiguous field `path`, or an empty dict to leave the field unchanged.

    A parameter describes the input if the model runs with the value from the data and fails with another value.
    """
    if not _is_required(parameter) and is_accepted({}):
        return {}
    accepted = [value for value in dict.fromkeys(candidates) if is_accepted({path: value})]
    if len(accepted) == 1 and _is_required(parameter) and is_accepted({path: 2 * accepted[0] + 2}):
        accepted.append(2 * accepted[0] + 2)
    if len(accepted) > 1:
        raise ArgumentError(
            f"it runs with `{path}` at {accepted[0]} and at {accepted[1]}, so the data does not determine that "
            f"argument. Pass --set {path}=VALUE."
        )
    return {path: accepted[0]} if accepted else {}  # If no value works, the first forward pass reports the error.


def _require_values(fields: Mapping[str, Parameter], values: FieldValues) -> None:
    missing = [path for path, parameter in fields.items() if _is_required(parameter) and path not in values]
    if missing:
        options = " ".join(f"--set {path}=VALUE" for path in missing)
        hint = f" {_RENAMING_HINT}" if {*missing} & {*list(fields)[:2]} else ""
        raise ArgumentError(
            f"its constructor needs {', '.join(f'`{path}`' for path in missing)}. Pass {options} "
            f"(a list is written as [64,32]), or name a function that builds the model.{hint}"
        )


def _call_with_sequences(signature: BuilderSignature, values: FieldValues) -> Any:
    """Call the builder with sequences as lists, and retry with tuples on a TypeError.

    Stored overrides do not distinguish lists from tuples.
    """
    fields = signature.list_fields()
    sequences = {path: value for path, value in values.items() if isinstance(value, tuple | list)}
    lists = {
        path: _convert_sequences(value, list)
        for path, value in sequences.items()
        if not (path in fields and _expects_tuple(fields[path]))
    }
    tuples = {path: _convert_sequences(value, tuple) for path, value in sequences.items()}
    try:
        return _call_builder(signature, values | tuples | lists)
    except TypeError:
        if lists:
            with suppress(TypeError):
                return _call_builder(signature, values | tuples)
        raise


def _expects_tuple(parameter: Parameter) -> bool:
    is_from_data = parameter.name in _ParameterNames(
        {*_SHAPE_NAMES, "shape", *_IMAGE_SIZE_NAMES, NUMERIC_INPUTS_PARAMETER}
    )
    return is_from_data or isinstance(parameter.default, tuple) or "tuple" in str(parameter.annotation).lower()


def _convert_sequences(value: object, sequence_type: type) -> object:
    if isinstance(value, tuple | list):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value


def _call_builder(signature: BuilderSignature, values: FieldValues) -> Any:
    keywords = {path: value for path, value in values.items() if "." not in path}
    for name, config in signature.configs.items():
        if name not in keywords:
            prefix = f"{name}."
            config_values = {
                path.removeprefix(prefix): value for path, value in values.items() if path.startswith(prefix)
            }
            keywords[name] = _call_builder(config, config_values)
    positional = [
        keywords.pop(name, parameter.default)
        for name, parameter in signature.parameters.items()
        if parameter.kind is Parameter.POSITIONAL_ONLY
    ]
    return signature.builder(*positional, **keywords)
