"""A client's values, made safe to store: no secrets, no NUL, and bounded with a visible mark."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote, unquote_plus

from pydantic_core import from_json

from mcp_tools.conf import get_settings
from mcp_tools.protocol import JSON
from mcp_tools.protocol.messages import count_values
from mcp_tools.protocol.schemas import branches, subschemas, type_of, types_of
from mcp_tools.secrets.masking import (
    LONG,
    MASK,
    SHORT,
    forms_of,
    is_secret_header,
    is_secret_name,
    mask_own_tokens,
    mask_text,
)
from mcp_tools.secrets.policy import is_secret_key
from mcp_tools.text import MAX_DEPTH, MAX_TEXT, storable

MAX_SECRETS = 200
# On an object: its undeclared keys, and those listed here, go to forms that only the call finds.
FORM_ARGUMENTS = "x-form-arguments"


class SecretMap:
    """What one input schema says of secrets. It is worked out as needed, and kept."""

    def __init__(self, schema: JSON) -> None:
        self.root = schema
        self.has_secrets = _declares_a_secret(schema)
        declared = {name for node in subschemas(schema) for name in node.get("properties", ())}
        # The keys that need no look, call after call.
        self.plain_names = {
            name for name in declared if not _is_secret(name) and mask_text(name) == name
        }
        self._known_options: dict[frozenset[int], list[JSON]] = {}

    def options(self, schemas: list[Any]) -> list[JSON]:
        """What a value may be, each once: a recursive union would double them at every level."""
        key = frozenset(map(id, schemas))
        if key not in self._known_options:
            options = [option for schema in schemas for option in branches(schema, self.root)]
            parts = [part for option in options for part in option.get("allOf", ())]
            options += [option for part in parts for option in branches(part, self.root)]
            self._known_options[key] = list({id(each): each for each in options if each}.values())
        return self._known_options[key]


@dataclass
class _FormArgument:
    """It may be for a password input, so it is masked until it has gone into another kind."""

    name: str
    value: Any


class Redaction:
    """Arguments with their secrets masked, and the means to mask those in a message too."""

    def __init__(
        self, arguments: JSON, schema: SecretMap, headers: Mapping[str, str] | None = None
    ) -> None:
        self._schema, self._headers = schema, {} if headers is None else headers
        self._secrets: set[str] = set()
        self._values_left = self._pairs_left = get_settings().MAX_VALUES
        self._has_form_arguments = False
        self._plain_inputs: set[tuple[str, str]] = set()
        self._arguments: JSON
        if schema.root:
            self._arguments = self._visit(arguments, [schema.root], 0)
        else:  # As when the tool's name is misspelt. Any of the values may be a secret.
            self._arguments = dict.fromkeys(map(mask_text, arguments), MASK)

    @property
    def arguments(self) -> JSON:
        """As far as is known by now."""
        return self._resolved(self._arguments) if self._has_form_arguments else self._arguments

    def note_input(self, name: str, value: Any, is_password: bool) -> None:
        """A value has reached its form, which tells what no schema could."""
        if not is_password:
            self._plain_inputs.add((name, repr(value)))
        elif value not in (None, ""):
            self._add(value)

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._resolved(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._resolved, value))
        return self._if_plain(value.name, value.value) if type(value) is _FormArgument else value

    def _if_plain(self, name: str, value: Any) -> Any:
        if value is None or isinstance(value, bool) or (name, repr(value)) in self._plain_inputs:
            return value
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with suppress(ValueError):
                value = from_json(value, allow_inf_nan=False)
        if isinstance(value, dict):  # A whole form's values.
            return {key: self._if_plain(key, each) for key, each in value.items()}
        return MASK

    def _add(self, secret: Any) -> None:
        def without(value: Any) -> Any:
            if isinstance(value, _FormArgument):
                return _FormArgument(value.name, without(value.value))
            if isinstance(value, dict):
                return {key: without(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(without, value))
            if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # JSON as text.
                return self.scrub(value)
            return MASK if str(value) == str(secret) else value

        self._hide(secret)
        vars(self).pop("_known", None)
        self._arguments = without(self._arguments)

    def scrub(self, message: str) -> str:
        # Secrets are cut to a length beyond what is stored, so even part of a long one is caught.
        if len(message) > MAX_TEXT * 2:
            return storable(self.scrub(message[: MAX_TEXT * 2]), length=len(message))
        if not (known := self._known):
            return mask_text(message)
        readings = "\n".join([message, *_decodings(message)])
        forms = sorted((form for form in known if form in readings), key=len, reverse=True)

        def without_encoded(word: re.Match[str]) -> str:
            # Encoders differ in what they escape, so the message is decoded instead.
            for plain in _decodings(word[0]):
                if (masked := _without(forms, plain)) != plain:
                    return masked
            return word[0]

        message = _without(forms, message)
        return mask_text(re.sub(r"(?<!\S)\S*[%+]\S*", without_encoded, message))

    @cached_property
    def _known(self) -> set[str]:
        for name, value in self._headers.items():
            # One of our own tokens is told by its shape, which is quicker.
            if is_secret_header(name) and len(value) >= LONG and mask_own_tokens(value) == value:
                self._secrets.add(value)
        return {form[:MAX_TEXT] for secret in self._secrets for form in _forms(secret) if form}

    def _visit(self, value: Any, schemas: list[Any], depth: int) -> Any:
        options = self._schema.options(schemas)
        if any(option.get("format") == "password" for option in options):
            return self._hide(value)
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            self._values_left -= count_values(value.encode(errors="replace"))
            if self._values_left < 0:  # Too much to look through, so it may hold anything.
                may_be_secret = self._schema.has_secrets or _is_secret(value)
                return self._hide(value) if may_be_secret else self._masked(value)
            with suppress(ValueError):  # Objects also arrive as JSON text.
                decoded = from_json(value, allow_inf_nan=False)
                masked = self._visit(decoded, schemas, depth + 1)
                return value if masked == decoded else masked
            if _is_secret(value):  # Broken JSON, which may hold anything.
                return self._hide(value)
        if self._is_misplaced(value, options):
            return self._hide(value)
        if isinstance(value, str):
            return self._masked(value)
        if not isinstance(value, dict | list):
            return value
        if depth > 4 * MAX_DEPTH:
            return self._hide(value)
        if isinstance(value, list):
            if len(value) == 2 and self._is_secret_header(value[0]):
                return [value[0], self._hide(value[1])]
            items = [s for o in options for s in (o.get("items"), *o.get("prefixItems", ())) if s]
            items = list({id(each): each for each in items}.values())  # A batch repeats its own.
            # An object goes by its place. Anything else may be a secret in another's place.
            places = options[0].get("prefixItems", ()) if len(options) == 1 else ()
            own = places if len(places) == len(value) else [None] * len(value)
            return [
                self._visit(item, [place] if place and type(item) is dict else items, depth + 1)
                for item, place in zip(value, own, strict=True)
            ]
        masked, known = {}, {name for option in options for name in option.get("properties", ())}
        for key, item in value.items():
            # A misspelt or misplaced secret is still one.
            is_stray = self._schema.has_secrets and known and key not in known
            is_named = key == "value" and _is_secret(value.get("name") or value.get("key"))
            is_plain = key in self._schema.plain_names
            shown = key if is_plain else self._masked(key)
            if is_stray or is_named or (not is_plain and _is_secret(key)):
                masked[shown] = self._hide(item)
                continue
            fields = (
                o.get("properties", {}).get(key, o.get("additionalProperties")) for o in options
            )
            masked[shown] = self._visit(item, list(filter(None, fields)), depth + 1)
            if any(_is_for_a_form(key, option) for option in options):
                masked[shown], self._has_form_arguments = _FormArgument(key, masked[shown]), True
        return masked

    def _is_misplaced(self, value: Any, options: list[JSON]) -> bool:
        """Such as a bare password, sent for the object or the list that should hold it."""
        return (
            self._schema.has_secrets
            and isinstance(value, str | list)
            and not any(type_of(value) in types_of(option) for option in options)
            and any(_declares_a_secret(option) for option in options)
        )

    def _is_secret_header(self, name: Any) -> bool:
        """For the first of a pair, which in a list such as ["key", "ring"] is not a name at all."""
        return isinstance(name, str) and is_secret_header(name)

    def _masked(self, text: str) -> str:
        self._pairs_left -= text.count("=") + text.count(":")
        # With too much to look through, only the part that would be stored is kept.
        return mask_text(text if self._pairs_left >= 0 else storable(text), self._hide)

    def _hide(self, value: Any) -> str:
        waiting = [value]
        while waiting and len(self._secrets) < MAX_SECRETS:
            item = waiting.pop()
            if isinstance(item, dict | list):
                waiting += item.values() if isinstance(item, dict) else item
            elif isinstance(item, str) or (type(item) in (int, float) and abs(item) < math.inf):
                self._secrets.add(str(item))
        return MASK


def _declares_a_secret(schema: JSON) -> bool:
    return any(node.get("format") == "password" for node in subschemas(schema))


def _is_for_a_form(key: str, option: JSON) -> bool:
    listed = option.get(FORM_ARGUMENTS)
    return listed is not None and (key in listed or key not in option.get("properties", ()))


def _is_secret(name: Any) -> bool:
    return isinstance(name, str) and (is_secret_name(name) or is_secret_key(name))


def _forms(secret: str) -> list[str]:
    """The ways in which a message may repeat it."""
    secret = secret[:MAX_TEXT]
    # The credential in "Bearer abc" or "id=abc; theme=dark", without the rest.
    parts = re.findall(r"(?:^(?:Bearer|Basic|Token) |=)([^\s;=]{8,})", secret)[:10]
    return [*forms_of(secret), unquote(secret), *parts]


def _decodings(text: str) -> list[str]:
    return [unquote(text), unquote_plus(text), unquote_plus(unquote(text))]


def _without(secrets: list[str], message: str) -> str:
    for secret in secrets:
        if len(secret) >= SHORT:
            message = message.replace(secret, MASK)
        elif secret in message:  # Or a secret "1" would blot out half of every number.
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, message)
    return message
