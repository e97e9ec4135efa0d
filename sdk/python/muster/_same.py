"""Checks that a value which is stored as a checkpoint would be read back unchanged."""

import dataclasses
import datetime
import enum
import functools
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from ._json import Path, Unkept, valid_text
from ._plain import members

REMEDY = "give it a type in `of` that reads back what it writes, or store a simpler value"
CONVERTIBLE = (dict, list, tuple, str, int, float)


def require_same(before: Any, after: Any, declared: list[Any], path: Path) -> None:
    """Raises an `Unkept` where `after` differs from `before`. `declared` has the annotations that may apply here."""
    if isinstance(before, str) and isinstance(after, str) and valid_text(before, path) == after:
        return
    if class_of(before) is not class_of(after):
        if isinstance(before, Iterator) or is_equal_number(before, after):
            return
        is_collection = any(isinstance(before, kind) and isinstance(after, kind) for kind in (dict, list, set))
        if not is_collection and not is_conversion(before, after, declared):
            raise changed(before, after, path)
        if not is_collection and not (isinstance(before, list | tuple) and isinstance(after, list | tuple)):
            return
    if (fields := fields_of(before)) is not None:
        restored, hints = fields_of(after) or {}, hints_of(before.__class__)
        for name, value in fields.items():
            if is_converted_by_author(before, name):
                continue
            require_same(value, restored.get(name), [hints.get(name, Any)], (path, name))
    elif isinstance(before, Mapping):
        inner, keys = item_annotations(declared), {key: key for key in after}
        for key, value in before.items():
            if key not in keys:
                raise Unkept((path, str(key)), f"this key of type {type(key).__name__} would not come back", REMEDY)
            require_same(key, keys[key], inner, (path, str(key)))
            require_same(value, after[key], inner, (path, str(key)))
    elif isinstance(before, list | tuple | deque) and len(before) == len(after):
        inner = item_annotations(declared)
        for index, (value, item) in enumerate(zip(before, after, strict=True)):
            require_same(value, item, inner, (path, index))
    elif not is_equal(before, after):
        raise changed(before, after, path)


def is_converted_by_author(record: Any, name: str) -> bool:
    """Whether a model itself says that this field is to be stored as something else."""
    if not hasattr(record, "__pydantic_fields_set__"):
        return False
    from ._pydantic_dump import layouts_of

    if record.model_config.get("use_enum_values") and isinstance(vars(record).get(name), enum.Enum):
        return True
    layout = layouts_of(record.__class__).of(record)
    field = layout.fields.get(name) if layout else None
    return field is not None and field.has_serializer


def class_of(value: Any) -> Any:
    """The value's class. Pydantic makes a separate class for `Page[int]`, which counts as `Page` here."""
    return getattr(type(value), "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def is_equal(before: Any, after: Any) -> bool:
    if isinstance(before, datetime.datetime):
        # With `==`, a time in the hour that daylight saving repeats never equals a time in another zone.
        return bool(before.isoformat() == after.isoformat())
    if isinstance(before, Decimal) and before.is_nan():
        return bool(after.is_nan())
    # A class with no equality of its own leaves nothing to compare.
    is_opaque = before.__class__.__eq__ is object.__eq__ and not isinstance(before, enum.Enum)
    return is_opaque or (before == after) is not False


def is_equal_number(before: Any, after: Any) -> bool:
    """Whether only the type of a number has changed, as for 3 in a float field, or for NumPy's float."""
    is_number = isinstance(before, int | float) and not isinstance(before, bool)
    return is_number and type(after) in (int, float) and bool(before == after)


def is_conversion(before: Any, after: Any, declared: list[Any]) -> bool:
    """Whether the work returned raw data for `of` to read, as a dict for a model or a tuple for a list."""
    if type(before) not in CONVERTIBLE or (isinstance(before, int | float) and type(after) in (int, float, bool)):
        return False
    kinds = [get_origin(each) or each for each in alternatives(declared)]
    return not any(kind in (Any, object, type(before)) or isinstance(kind, TypeVar) for kind in kinds)


def alternatives(declared: list[Any]) -> Iterator[Any]:
    for annotation in declared:
        for member in members(annotation):
            if get_origin(member) is Annotated:
                yield from alternatives([get_args(member)[0]])
            else:
                yield member


def item_annotations(declared: list[Any]) -> list[Any]:
    """The annotations of whatever these containers hold."""
    found: list[Any] = []
    for each in alternatives(declared):
        if each in (Any, object, list, tuple, dict):
            found.append(Any)
        elif get_args(each):
            found += get_args(each)
        elif isinstance(each, type) and issubclass(each, dict | tuple):
            found += hints_of(each).values()
    return found


def fields_of(value: Any) -> dict[str, Any] | None:
    if hasattr(value, "__pydantic_fields_set__"):
        fields = {name: vars(value).get(name) for name in type(value).model_fields}
        return fields | (getattr(value, "__pydantic_extra__", None) or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


@functools.lru_cache(maxsize=256)
def hints_of(kind: Any) -> dict[str, Any]:
    if hasattr(kind, "model_fields"):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    try:
        return get_type_hints(kind)
    except NameError:
        return {}


def changed(before: Any, after: Any, path: Path) -> Unkept:
    # The values are left out: a field that its model keeps out of JSON may be a password.
    was, becomes = type(before).__name__, type(after).__name__
    how = f"as another {was}" if was == becomes else f"as type {becomes}"
    return Unkept(path, f"a value of type {was} would come back {how}", REMEDY)
