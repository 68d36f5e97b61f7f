"""What someone who confirms or approves a call is shown of it.

The audit log masks whatever looks like a secret. Here that would let an agent choose what stays
unseen, so a value is masked only where the tool's schema or the model's field says so.
"""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from mcp_tools.calls.catalog import Entry
from mcp_tools.declarations.functions import Signature
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.schemas import choices_of, types_of
from mcp_tools.schemas.arguments import field_for, name_for
from mcp_tools.schemas.json_schema import HOLDERS, ITEM_NAMES
from mcp_tools.secrets.arguments import MAX_SECRETS, SecretMap
from mcp_tools.secrets.masking import MASK, SHORT, forms_of, is_secret_name


class Disclosure:
    """Arguments, in full but for the secrets that are declared."""

    def __init__(self, arguments: JSON, schema: JSON) -> None:
        self._sent, self._schema = arguments, SecretMap(schema)
        self._secrets: list[str] = []

    @classmethod
    def of(cls, entry: Entry, arguments: JSON) -> Self:
        return cls(arguments, schema_of(entry))

    @property
    def secrets(self) -> list[str]:
        _ = self.arguments  # Which finds them.
        return self._secrets

    @cached_property
    def arguments(self) -> JSON:
        """Not worked out at once: a rehearsal begins before validation has bounded their size."""
        shown: JSON = numbers.with_digits(self._visit(self._sent, [self._schema.root]))
        return shown

    def scrub(self, text: str) -> str:
        """Without the secret arguments, which a tool may put in a field that is not secret."""
        return self._pattern.sub(MASK, text) if self._pattern else text

    @cached_property
    def _pattern(self) -> re.Pattern[str] | None:
        # What another argument shows is no secret, and sending it as one must not hide it.
        shown = json.dumps(self.arguments, ensure_ascii=False)
        forms = {
            form
            for secret in self._secrets[:MAX_SECRETS]
            if len(secret) < SHORT or _as_in_json(secret) not in shown
            for form in forms_of(secret)
        }
        patterns = [
            re.escape(form) if len(form) >= SHORT else rf"\A{re.escape(form)}\Z"
            for form in sorted(filter(None, forms), key=len, reverse=True)
        ]
        return re.compile("|".join(patterns)) if patterns else None

    def _visit(self, value: Any, schemas: list[Any]) -> Any:
        options = self._schema.options(schemas)
        if any(option.get("format") == "password" for option in options):
            return self._hide(value)
        if isinstance(value, str):
            return self._visit_text(value, options)
        if isinstance(value, list):
            return [
                self._visit(item, [_item_schema(option, index) for option in options])
                for index, item in enumerate(value)
            ]
        if isinstance(value, dict):
            return {key: self._visit_member(key, item, options) for key, item in value.items()}
        return value

    def _visit_text(self, text: str, options: list[JSON]) -> Any:
        """An object may arrive as JSON text. Where text is allowed, though, it is only text."""
        schemas = [
            option.get("contentSchema") if "string" in types_of(option) else option
            for option in options
        ]
        if not (schemas and all(schemas) and text.lstrip().startswith(("{", "["))):
            return text
        with suppress(ValueError):
            decoded = numbers.decode(text.encode())
            if (masked := self._visit(decoded, schemas)) != decoded:
                return masked
        return text

    def _visit_member(self, key: str, value: Any, objects: list[JSON]) -> Any:
        schemas = []
        for option in objects:
            if not (fields := _fields_filled_by(key, option)):
                # The agent chose this key, so its name counts for nothing.
                patterns = option.get("patternProperties", {})
                schemas += [option.get("additionalProperties"), *patterns.values()]
            for name, schema in fields.items():
                if is_secret_name(name) and not self._is_a_choice(schema):
                    return self._hide(value)
                schemas.append(schema)
        return self._visit(value, schemas)

    def _is_a_choice(self, schema: Any) -> bool:
        """Such as `auth: Literal["basic", "none"]`, or `reset_password: bool`."""
        options = self._schema.options([schema])
        return bool(options) and all(
            choices_of(option) or types_of(option) <= {"boolean", "null"} for option in options
        )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._hide(item)
        elif isinstance(value, str) or type(value) is int:
            self._secrets.append(str(value))
        return None if value is None else MASK


def schema_of(entry: Entry) -> JSON:
    """That of all the arguments which it accepts, published or not."""
    contract = entry.tool.handler.contract
    return contract.accepted_schema if isinstance(contract, Signature) else contract.input_schema


def _fields_filled_by(key: str, option: JSON) -> JSON:
    """The schema of each declared field that a key of this object fills, by the field's name."""
    if routes := option.get(HOLDERS, {}).get(key):
        return {name: option["properties"][name] for name, *_steps in routes}
    if key in (names := option.get(ITEM_NAMES, ())):
        return {key: _item_schema(option, names.index(key))}
    field = field_for(key, option)
    return {} if field is None else {name_for(key, option): field}


def _item_schema(option: JSON, index: int) -> Any:
    first = option.get("prefixItems", ())
    return first[index] if index < len(first) else option.get("items")


def _as_in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
