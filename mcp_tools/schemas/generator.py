"""JSON Schemas for Python types, by way of the hooks of pydantic's GenerateJsonSchema."""

import base64
import re
from contextlib import suppress
from enum import Flag
from typing import Annotated, Any, get_type_hints

from django.db.models import Choices
from django.utils.functional import Promise
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema, to_jsonable_python

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described, map_children, subschemas
from mcp_tools.schemas.introspection import field_note, inner_notes
from mcp_tools.schemas.json_schema import (
    ALIASES,
    CONVERTED,
    DECIMAL,
    DURATION,
    HOLDERS,
    ITEM_NAMES,
    KEYS,
    LABELS,
    LOCAL_MOMENT,
    NOTE,
    TAG,
    TIME_OF_DAY,
    UNBOUNDED,
    describe_choices,
    pattern_of,
)

Node = Any  # A part of a core schema.
WITH_FIELDS = ("dataclass-args", "model-fields", "typed-dict")


class Generator(GenerateJsonSchema):
    """Adds what Django and the author say of a field, and drops claims that values can break."""

    by_name = False  # Whether a field that has an alias is always taken by its name too.
    _class_config: core_schema.CoreConfig = core_schema.CoreConfig()  # Of the nearest class.

    def generate_inner(self, schema: Any) -> JSON:
        outer = self._class_config
        self._class_config = schema.get("config", outer)
        try:
            return super().generate_inner(schema)
        finally:
            self._class_config = outer

    def enum_schema(self, schema: core_schema.EnumSchema) -> JSON:
        result = super().enum_schema(schema)
        if issubclass(schema["cls"], Choices):
            result[NOTE] = describe_choices({item.value: item.label for item in schema["members"]})
        elif issubclass(schema["cls"], Flag):
            flags = "; ".join(f"{item.value} = {item.name}" for item in schema["members"])
            result = {key: value for key, value in result.items() if key not in ("const", "enum")}
            return result | {"type": "integer", NOTE: f"A sum of flags ({flags})."}
        # An enum with its own _missing_() decides for itself what else it takes.
        if self.mode == "validation" and "missing" not in schema:
            result[LABELS] = [
                [to_jsonable_python(item.value), str(getattr(item, "label", item.name))]
                for item in schema["members"]
                if isinstance(item.value, str | int)
            ]
        return result

    def str_schema(self, schema: core_schema.StringSchema) -> JSON:
        result = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            result["pattern"] = pattern_of(pattern)
        return result

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JSON:
        result, config = super().bytes_schema(schema), self._class_config
        is_result = self.mode == "serialization"
        form = config.get("ser_json_bytes" if is_result else "val_json_bytes", "utf8")
        if "serialization" in schema:
            return result
        if form != "utf8":
            return {**result, NOTE: "In hexadecimal." if form == "hex" else "In URL-safe base64."}
        if is_result:
            return {**result, NOTE: "UTF-8 text, or URL-safe base64 where the result says so."}
        return result

    def float_schema(self, schema: core_schema.FloatSchema) -> JSON:
        result = super().float_schema(schema)
        is_unbounded = schema.get("allow_inf_nan", self._class_config.get("allow_inf_nan"))
        return {**result, UNBOUNDED: True} if is_unbounded else result

    def named_tuple_schema(self, schema: Any) -> JSON:
        return {**super().named_tuple_schema(schema), ITEM_NAMES: list(schema["cls"]._fields)}

    def call_schema(self, schema: core_schema.CallSchema) -> JSON:
        # A NamedTuple, before pydantic 2.14.
        names = getattr(schema["function"], "_fields", ())
        return {**super().call_schema(schema), ITEM_NAMES: list(names)}

    def dict_schema(self, schema: core_schema.DictSchema) -> JSON:
        result, keys = super().dict_schema(schema), schema.get("keys_schema", {"type": "any"})
        if self.mode == "validation" and keys["type"] not in ("any", "str"):
            key_schema = self.generate_inner(keys)
            if not any("$ref" in node for node in subschemas(key_schema)):
                result[KEYS] = key_schema
        return result

    def dataclass_args_schema(self, schema: core_schema.DataclassArgsSchema) -> JSON:
        if self.mode == "validation":
            fields = [field for field in schema["fields"] if field.get("init", True)]
            schema = {**schema, "fields": fields}
        return super().dataclass_args_schema(schema)

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JSON:
        return _converted(super().function_before_schema(schema))

    def function_wrap_schema(self, schema: core_schema.WrapValidatorFunctionSchema) -> JSON:
        return _converted(super().function_wrap_schema(schema))

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JSON:
        # Some pydantic versions add a pattern which "2E-8", their own output, does not match.
        if self.mode == "serialization":
            return {"type": "string"}
        number = super().decimal_schema(schema)["anyOf"][0]
        return {"anyOf": [number, {"type": "string", DECIMAL: True}]}

    def json_or_python_schema(self, schema: core_schema.JsonOrPythonSchema) -> JSON:
        result = super().json_or_python_schema(schema)
        # Secret[...], unlike SecretStr, leaves no mark on its schema for redaction to find.
        if _is_secret(schema.get("serialization")):
            return {**result, "format": "password"}
        return result

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JSON:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": LOCAL_MOMENT, NOTE: "ISO 8601, without an offset."}
        return super().datetime_schema(schema)

    def time_schema(self, schema: core_schema.TimeSchema) -> JSON:
        # The "time" format demands an offset, and Django's times have none.
        return {"type": "string", "pattern": TIME_OF_DAY, NOTE: "A time of day, as HH:MM:SS."}

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JSON:
        result = super().timedelta_schema(schema)
        return {**result, DURATION: True} if result["type"] == "string" else result

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JSON:
        result = super().tagged_union_schema(schema)
        if self.mode == "validation" and "discriminator" in result:
            result[TAG] = result["discriminator"]["propertyName"]
        return result

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JSON:
        result = super().default_schema(schema)
        # A default is not validated, so `name: str = None` does give null.
        is_null = self.mode == "serialization" and schema.get("default", ...) is None
        if is_null and {"type": "null"} not in result.get("anyOf", ()):
            result.pop("default", None)
            return {"anyOf": [result, {"type": "null"}], "default": None}
        return result

    def encode_default(self, dft: Any) -> Any:
        if isinstance(dft, bytes) and self.mode == "serialization":
            with suppress(ValueError):  # Unless it is not UTF-8.
                return super().encode_default(dft)
            return base64.urlsafe_b64encode(dft).decode()
        return super().encode_default(without_lazy_text(dft))

    def ser_schema(self, schema: Any) -> JSON | None:
        if _is_secret(schema):  # Asterisks, whatever it holds.
            return {"type": "string"}
        result = super().ser_schema(schema)
        function = schema.get("function")
        if function is None or (getattr(function, "__module__", "") or "").startswith("pydantic."):
            return result
        # The author's own serializer may give anything, unless it declares a type.
        return {key: value for key, value in (result or {}).items() if key != "format"}

    def model_schema(self, schema: core_schema.ModelSchema) -> JSON:
        return self._with_fields(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JSON:
        return self._with_fields(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JSON:
        return self._with_fields(super().typed_dict_schema(schema), schema)

    def _with_fields(self, result: JSON, shape: Any) -> JSON:
        """Add each field's note, and the other keys that it is taken by."""
        config, hints = shape.get("config", {}), _hints_of(shape.get("cls"))
        properties = result.get("properties", {})
        for name, field in fields_of(shape).items():
            if self.mode == "serialization":
                paths = [[field.get("serialization_alias", name)]]
            else:
                paths = paths_of(field) if config.get("validate_by_alias", True) else []
            known_as = next((path[0] for path in paths if len(path) == 1), name)
            if known_as not in properties:
                continue
            if note := field_note(hints.get(name)):
                properties[known_as].setdefault("description", note)
            if notes := inner_notes(hints.get(name)):
                properties[known_as] = described(properties[known_as], notes)
            if self.by_name or config.get("validate_by_name"):
                paths.append([name])
            for key, *inside in paths:
                if inside and key not in properties:
                    result.setdefault(HOLDERS, {}).setdefault(key, []).append([known_as, *inside])
                elif key not in properties:
                    result.setdefault(ALIASES, {})[key] = known_as
        return result


def _converted(schema: JSON) -> JSON:
    node = map_children(schema, _converted)
    is_checked = node.get("type") in ("array", "integer", "string")
    return {**node, CONVERTED: True} if is_checked else node


def _is_secret(serialization: Any) -> bool:
    function = (serialization or {}).get("function")
    return getattr(function, "__name__", "") == "_serialize_secret"


def _hints_of(shape: Any) -> dict[str, Any]:
    if fields := getattr(shape, "__pydantic_fields__", None):
        return {
            name: Annotated[(each.annotation, *each.metadata)] if each.metadata else each.annotation
            for name, each in fields.items()
        }
    with suppress(NameError, TypeError):  # A name that only pydantic can find, or no class at all.
        return get_type_hints(
            shape, localns={shape.__name__: shape} if shape else {}, include_extras=True
        )
    return {}


def fields_of(shape: Node) -> dict[str, Node]:
    """The fields of a model, a dataclass or a TypedDict, by name."""
    node = shape
    while node["type"] not in WITH_FIELDS:
        if "schema" not in node or node.get("root_model"):
            return {}
        node = node["schema"]
    fields = node["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def paths_of(field: Node) -> list[list[Any]]:
    """A field's aliases, each as the keys that lead to its value."""
    alias = field.get("validation_alias")
    if not alias:
        return []
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def without_lazy_text(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(without_lazy_text, value))
    if type(value) is dict:
        return {key: without_lazy_text(each) for key, each in value.items()}
    return str(value) if isinstance(value, Promise) else value
