"""JSON serialization of records, including the types that have a custom JSON representation."""

import json
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, TypeAdapter, WrapSerializer

from bench.tasks import STORED_TASKS, Task


def _drop_null_fields(value: object, dump: Callable[[object], Any]) -> object:
    fields = dump(value) or {}
    return {name: item for name, item in fields.items() if item is not None}


StoredTask = Annotated[Task, PlainValidator(lambda name: STORED_TASKS[name]), PlainSerializer(lambda task: task.name)]
type WithoutNulls[Record] = Annotated[Record, WrapSerializer(_drop_null_fields)]
# A None record is serialized as an empty object, and a field whose value is None is omitted.
type Sparse[Record] = Annotated[
    Record | None, BeforeValidator(lambda fields: fields or None), WrapSerializer(_drop_null_fields)
]


@cache
def _get_type_adapter(record_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)


def to_dict(record: object) -> Any:
    """Convert `record` to nested dicts, lists, strings and numbers."""
    record_type: type = type(record)
    return _get_type_adapter(record_type).dump_python(record, warnings=False)


def from_dict[Record](record_type: type[Record], data: object) -> Record:
    """Convert `data` to a `record_type`. Raise ValueError if a field does not have its declared type."""
    return _get_type_adapter(record_type).validate_python(data)  # type: ignore[arg-type]


def to_json(data: object) -> str:
    """Serialize `data`. Raise ValueError for NaN or infinity, which JSON cannot represent."""
    return json.dumps(data, allow_nan=False, separators=(",", ":"))


def from_json[Record](record_type: type[Record], text: str | bytes) -> Record:
    return from_dict(record_type, json.loads(text))
