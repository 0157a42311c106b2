"""Declarative dataclass fields. Validation, error messages and help text are generated from each declaration."""

import dataclasses
import inspect
import math
import textwrap
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from bench.errors import BadInputError, make_unknown_name_error

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false"}
_DOCSTRING_WIDTH = 100


def declare_field(default: Any, help: str, **attributes: Any) -> Any:
    """Return a dataclass field with `default` and `help`. `attributes` are the optional fields of `FieldSpec`."""
    metadata = {"declared": {"default": default, "help": help, **attributes}}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class FieldSpec:
    """The type, default, constraints and help text of an option or a recipe field."""

    name: str
    value_type: type  # The type of a single value.
    is_sequence: bool  # The field takes a list of values.
    default: Any
    help: str
    limits: tuple[float, float] | None = None  # The inclusive minimum and maximum of a single value.
    choices: Collection[str] = ()
    allow_duplicates: bool = False  # Duplicate values are preserved instead of removed.
    repeatable: bool = False  # The flag may be passed several times, and a value may contain a comma.
    group: str = ""  # The section heading in --help.
    metavar: str | None = None
    local: bool = False  # The value is machine-specific, so the stored command omits it.
    for_studies: bool = False  # The `study` command also accepts this option.
    for_tables: bool = False  # The option affects how a table is read, and is rejected for images.
    python_type: str = ""  # The annotation of a single value passed from Python, if it is wider than `value_type`.
    python_help: str = ""  # Additional help text that applies only to the Python API.

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def expected_description(self) -> str:
        """A description of the valid values, such as "an integer from 1 to 100"."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        type_description = _TYPE_DESCRIPTIONS.get(self.value_type, "a name")
        if not self.limits:
            return type_description
        low, high = self.limits
        if high == math.inf:
            return f"{type_description} of at least {low:,}"
        return f"{type_description} from {low:,} to {high:,}"

    def validate_value(self, value: object, display_name: str, strict: bool = False) -> Any:
        """Return `value` converted to the declared type, or raise BadInputError if it is invalid.

        `display_name` identifies the field in the error message. If `strict` is true, strings are not converted.
        """
        from pydantic import ValidationError

        try:
            return self._validator.validate_python(value, strict=strict)
        except ValidationError:
            if self.choices:
                raise make_unknown_name_error(f"{display_name} value", str(value), self.choices) from None
            raise BadInputError(f"{display_name} must be {self.expected_description}, got {value}.") from None

    @cached_property
    def _validator(self) -> "TypeAdapter[Any]":
        # Imported lazily, because importing pydantic would double the run time of --help.
        from pydantic import Field, TypeAdapter

        annotation: Any = Literal[tuple(self.choices)] if self.choices else self.value_type
        if self.value_type is float:
            annotation = Annotated[annotation, Field(allow_inf_nan=False)]
        if self.limits:
            low, high = self.limits
            annotation = Annotated[annotation, Field(ge=low, le=high)]
        return TypeAdapter(annotation)


@cache
def get_field_specs(dataclass_type: type) -> dict[str, FieldSpec]:
    """Return the specs, by field name, of a dataclass whose fields were created with `declare_field`."""
    specs = {}
    for field in dataclasses.fields(dataclass_type):
        value_type, is_sequence = _parse_annotation(field.type)
        specs[field.name] = FieldSpec(field.name, value_type, is_sequence, **field.metadata["declared"])
    return specs


def document_fields[Documented](
    section: str, specs: Mapping[str, FieldSpec], show_defaults: bool = True
) -> Callable[[Documented], Documented]:
    """Return a decorator that appends the help text of `specs` to a docstring, under the heading `section`."""

    def append_section(documented: Documented) -> Documented:
        if documented.__doc__:  # `python -OO` removes docstrings.
            entries = [_format_docstring_entry(spec, show_defaults) for spec in specs.values()]
            documented.__doc__ = "\n".join([inspect.cleandoc(documented.__doc__), "", f"{section}:", *entries])
        return documented

    return append_section


def _format_docstring_entry(spec: FieldSpec, show_default: bool) -> str:
    sentences = [f"{spec.name}: {spec.help}", spec.python_help]
    if spec.choices:
        sentences.append(f"Choices: {', '.join(spec.choices)}.")
    if show_default and spec.default not in (None, (), {}):
        sentences.append(f"Default: {spec.default!r}.")
    text = " ".join(filter(None, sentences))
    return textwrap.fill(
        text, _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
    )


def _parse_annotation(annotation: Any) -> tuple[type, bool]:
    """Return the first concrete type in `annotation`, and whether it is inside a tuple.

    For example, `tuple[int, ...] | None` yields `(int, True)`.
    """
    is_sequence = False
    while arguments := typing.get_args(annotation):
        container = typing.get_origin(annotation)
        if container is dict:
            return dict, False
        is_sequence = is_sequence or container is tuple
        annotation = arguments[0]
    return annotation, is_sequence
