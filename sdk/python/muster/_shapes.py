"""Between Python types and JSON: a schema for each type, and its values in both directions."""

import json
from typing import Any, Literal

from ._json import Path, as_text, to_json
from ._plain import NotPlain, plain
from ._same import require_same
from ._values import Json

Mode = Literal["validation", "serialization"]


class Shape:
    """One type annotation, with its schema and its conversions to and from JSON.

    A handler has one for its input, which it reads with `load`, and one for its output, which it writes with `dump`. A
    checkpoint has one too, and uses `store` and `restore`.

    The types of `_plain` never go through Pydantic, so that installing it changes nothing about them. Every other type
    gets a Pydantic `adapter`, and only then is Pydantic imported.
    """

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.adapter: Any = None
        try:
            self.plain = plain(annotation, ())
        except NotPlain as error:
            try:
                from pydantic import TypeAdapter
            except ImportError:
                raise TypeError(f"{error}; use JSON's types and dataclasses, or install Pydantic 2") from None
            from ._pydantic_layout import Layouts
            from ._pydantic_load import has_smart_union

            self.adapter = TypeAdapter(annotation)
            self.layouts = Layouts(self.adapter.core_schema)
            self.has_smart_union = has_smart_union(self.adapter.core_schema)

    def schema(self, mode: Mode) -> Json:
        if self.adapter is None:
            return self.plain.schema
        from ._pydantic_schema import ContractGenerator

        return dict(self.adapter.json_schema(mode=mode, schema_generator=ContractGenerator))

    def load(self, data: Any) -> Any:
        """Reads an input, or raises a `Misfit`."""
        value = self.restore(data)
        if self.adapter is not None:
            from ._pydantic_load import require_unchanged

            require_unchanged(self.layouts, data, value)
        return value

    def dump(self, value: Any, *, to_restore: bool = False, path: Path = ()) -> Any:
        """Gives JSON that has all of the value, or raises an `Unkept`."""
        if self.adapter is None:
            return to_json(value, path)
        from ._pydantic_dump import Dump

        def write() -> Any:
            return self.adapter.dump_python(value, mode="json", by_alias=True, round_trip=to_restore, warnings=False)

        return to_json(Dump(self.layouts, to_restore=to_restore).write_checked(value, write, path), path)

    def store(self, value: Any) -> Any:
        """Gives JSON from which `restore` makes the same value, or raises an `Unkept` or a `Misfit`."""
        data = self.dump(value, to_restore=True)
        # It is restored from a copy, since a `__post_init__` may change what it is given.
        restored = self.restore(json.loads(as_text(data)))
        if self.adapter is not None or not self.plain.is_json:
            require_same(value, restored, [self.annotation], ())
        return data

    def restore(self, data: Any) -> Any:
        """Reads a checkpoint. It is less strict than `load`, since an older SDK stored values unchecked."""
        if self.adapter is None:
            return self.plain.load(data, ())
        from ._pydantic_load import validate

        return validate(self.adapter, self.layouts, data, has_smart_union=self.has_smart_union)
