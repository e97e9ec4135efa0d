"""Pydantic's JSON Schema, corrected where a type's own values would break it."""

import enum
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from ._json import Unkept, to_json
from ._pydantic_dump import Dump
from ._pydantic_layout import Layouts
from ._values import Json

CLOCK = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
ZONE = "([Zz]|[+-][0-9]{2}:[0-9]{2})"


class ContractGenerator(GenerateJsonSchema):
    def datetime_schema(self, schema: Any) -> Json:
        """The format `date-time` needs a zone, which a `NaiveDatetime` must not have."""
        made = super().datetime_schema(schema)
        if schema.get("tz_constraint") == "naive" and made.pop("format", None):
            made["pattern"] = f"^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[Tt ]{CLOCK}$"
        return made

    def time_schema(self, schema: Any) -> Json:
        """The format `time` needs a zone, which a time of day seldom has."""
        made = super().time_schema(schema)
        if schema.get("tz_constraint") != "aware" and made.pop("format", None):
            made["pattern"] = f"^{CLOCK}{ZONE}?$"
        return made

    def enum_schema(self, schema: Any) -> Json:
        """Any combination of flags is valid too, so the schema cannot list the values."""
        made = super().enum_schema(schema)
        if issubclass(schema["cls"], enum.Flag):
            made.pop("enum", None)
        return made

    def dict_schema(self, schema: Any) -> Json:
        """A key is a string in JSON, so the schema of a key of another type would refuse every key."""
        made = super().dict_schema(schema)
        names = made.get("propertyNames", {})
        if "$ref" in names:
            names = self.get_schema_from_definitions(names["$ref"]) or {}
        listed = names.get("enum", [names.get("const", "")])
        if names.get("type", "string") != "string" or not all(isinstance(name, str) for name in listed):
            del made["propertyNames"]
        return made

    def default_schema(self, schema: Any) -> Json:
        """The host fills a contract's defaults into an input, so one that JSON would change is left to Pydantic."""
        made = super().default_schema(schema)
        if "default" in made and "default" in schema:
            dump = Dump(Layouts({}), to_restore=self.mode == "validation")
            try:
                made["default"] = to_json(dump.check(schema["default"], made["default"], (), False))
            except Unkept:
                del made["default"]
        return made
