"""Masking the result of a tool that is made from a view, a page or a model.

A value is masked by its key, at any depth. It is also masked wherever else it appears, and so is
what the call loaded from a secret field or stored in one. Either way alone leaves secrets.
"""

import base64
import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any
from uuid import UUID

from django.core.exceptions import PermissionDenied
from pydantic_core import from_json, to_json

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, choices_of, types_of
from mcp_tools.secrets.masking import (
    FOLD,
    LONG,
    MASK,
    KnownSecrets,
    is_hash,
    is_secret_entry,
    mask_own_tokens,
    mask_webhooks,
)
from mcp_tools.secrets.policy import is_secret_key

CHUNK = 2**24  # A file is searched in pieces of this many bytes.
MAX_UNPACKED = 2**30
MIN_IN_FILE = 6  # A shorter secret would be found in a file by chance.

WITHHELD = (
    "The file holds a password or another secret that cannot be masked in it, so it was withheld, "
    "and any changes to the database were undone. Leave that column out if you can, ask for fewer "
    "rows as text, or do this in a browser."
)

_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+(?:Z|[+-][\d:]+)?)?")
_PASSWORD_IN_URL = re.compile(r"(://[^\s/?#:@]*:)[^\s/?#@]+(?=@)")
# A line of YAML, of an INI file or of a shell's settings.
_SETTING = re.compile(
    r"""^[ \t-]*+(?:export )?([\w.-]{1,80})[ \t]*[:=][ \t]*["']?((?:Bearer )?[^\s"']+)["']?\s*?$""",
    re.MULTILINE,
)
# In other text, such as JSON that is cut short, a value must be in quotes or look generated. The
# parameters of a storage's signed link are left alone: it expires, and is what the reader came for.
_NAME = re.compile(r"""(?<![\w.-])(?!X-Amz-|X-Goog-)([\w.-]{1,80}+)(?:["']: ?|[:=] ?)""")
_QUOTED = re.compile(r"""["']([^"'\n…]{1,2000})""")
_GENERATED = re.compile(
    rf"(?:(?:[>|]-?)?{FOLD})?(?:(?:Bearer|Basic|Token)(?:{FOLD}| ))?"
    r"(?=[^\s&]{0,80}\d)([\w.~+/=%-]{8,2000})"
)

_current: ContextVar["ResultMask | None"] = ContextVar("result_mask", default=None)


class ResultMask:
    """The secrets that one call has met."""

    def __init__(self) -> None:
        self._known = KnownSecrets()
        self._loaded: dict[str, set[str]] = {}  # By the name of their field.
        self._unindexed: list[Any] = []
        self.plain_keys: set[str] = set()  # The names of fields that only sound secret.

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def note(self, name: str, value: Any) -> None:
        """The value of a secret field."""
        if isinstance(value, bytes | memoryview):
            data = bytes(value)
            for text in (base64.b64encode(data).decode(), data.hex(), data.decode(errors="ignore")):
                self.note(name, text)
        elif value is not None and not isinstance(value, bool):
            loaded, text = self._loaded.setdefault(name, set()), _as_text(value)
            if text and text not in loaded:
                loaded.add(text)
                self._unindexed.append(value)

    def note_json(self, value: Any) -> None:
        """The value of a field that is not secret, though some of its keys may be."""
        self._by_key(value)

    def look_up(self, text: str) -> None:
        """A chance to note more secrets, for a text that is about to be masked."""

    def result(self, result: JSON, output_schema: JSON | None) -> JSON:
        """Raises PermissionDenied for a file that holds a secret, and is not text."""
        data = result.get("structuredContent")
        blocks = [(block, _data_in(block.get("resource", block))) for block in result["content"]]
        # Every part is read before any is masked, since one may name what another repeats.
        for block, parsed in blocks:
            self.look_up(block.get("resource", block).get("text", ""))
            if parsed is None or parsed != data:
                self._read(block.get("resource", block), parsed)
        masked = self._by_value(self._by_key(data))
        if masked != data and output_schema:
            masked = _fitted(masked, data, [output_schema], output_schema)
        content = [
            self._block(block, parsed, masked if parsed == data else None)
            for block, parsed in blocks
        ]
        return {**result, "content": content} | ({"structuredContent": masked} if data else {})

    def data(self, value: Any) -> Any:
        """JSON data that is not sent as a result, but must be masked as one."""
        self.look_up(to_json(value, inf_nan_mode="strings").decode())
        return self._by_value(self._by_key(value))

    def texts(self, values: list[Any]) -> list[Any] | None:
        """As data(), for a column of text and nulls. It is quick to give None, if none changes."""
        joined = "\n".join(filter(None, values))
        if ":" in joined or "=" in joined:
            self._by_key(values)
        has_hash = "$" in joined and any(map(is_hash, values))
        return self._by_value(values) if has_hash or self._masked(joined) != joined else None

    def text(self, message: str) -> str:
        self.look_up(message)
        return self._masked(self._by_key(message))

    def among(self, value: Any) -> Iterator[str]:
        """Each text in JSON data that is, as a whole, one of these secrets."""
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self.among(item)
        elif isinstance(value, str):
            is_secret = next(self._secrets().find(value), None) == (0, len(value))
            yield from [value] if is_secret else self.among(_parsed(value))

    def refuse_secrets_in(self, file: IO[bytes]) -> None:
        for chunk in _chunks(file):
            text = chunk.replace(b"\0", b"").decode(errors="ignore")  # UTF-16 has those NULs.
            self.look_up(text)
            if len(chunk) < CHUNK:
                self._by_key(_parsed(text))
            if any(end - start >= MIN_IN_FILE for start, end in self._secrets().find(text)):
                raise PermissionDenied(WITHHELD)
        file.seek(0)

    def _block(self, block: JSON, parsed: Any, masked: Any) -> JSON:
        """`parsed` is its text as JSON data, and `masked` what becomes of that, if it is known."""
        if "resource" in block:
            return {**block, "resource": self._block(block["resource"], parsed, masked)}
        if encoded := block.get("blob") or block.get("data"):
            self.refuse_secrets_in(io.BytesIO(base64.b64decode(encoded)))
        names = {"name", "text", "uri"} if parsed is None else {"uri"}
        if block.get("type") == "resource_link":
            names.remove("uri")
        block = {key: self._masked(item) if key in names else item for key, item in block.items()}
        if parsed is not None:
            masked = masked or self._by_value(self._by_key(parsed))
            if masked != parsed:
                block["text"] = to_json(masked, inf_nan_mode="strings").decode()
        return block

    def _read(self, block: JSON, parsed: Any) -> None:
        """Learn what stands under a secret key in a block's text."""
        text = block.get("text", "")
        self._by_key(text if parsed is None else parsed)
        if block.get("mimeType") == "text/csv":
            with suppress(csv.Error):
                self._by_key(list(csv.DictReader(io.StringIO(text), restkey="")))
        elif parsed is None:
            self._by_key([{name: value} for name, value in _SETTING.findall(text)])

    def _by_key(self, value: Any) -> Any:
        if isinstance(value, list):
            match value:  # A header as a pair, unless it is only two names.
                case [str(label), str(text)] if is_secret_key(label) and _GENERATED.fullmatch(text):
                    self._hide(text)
            return [self._by_key(item) for item in value]
        if isinstance(value, str) and (":" in value or "=" in value):
            self._by_key(_parsed(value) or list(_pairs_in(value)))  # To be masked by value.
        if not isinstance(value, dict):
            return value
        masked = {}
        for key, item in value.items():
            name = value.get("name", value.get("key")) if key == "value" else key
            if key in self._loaded and item is not None and _as_text(item) in self._loaded[key]:
                masked[key] = self._hide(item) if isinstance(item, dict | list) else MASK
            elif (
                isinstance(name, str)
                and name not in self.plain_keys
                and is_secret_entry(name, item)
            ):
                masked[key] = self._hide(item, has_counts=name.lower().endswith("tokens"))
            else:
                masked[key] = self._by_key(item)
        return masked

    def _hide(self, value: Any, *, has_counts: bool = False) -> Any:
        """It keeps its shape. That a secret is unset, or when it was set, is no secret."""
        if isinstance(value, dict):
            return {
                key: item if key == "id" else self._hide(item, has_counts=has_counts)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._hide(item, has_counts=has_counts) for item in value]
        if isinstance(value, str) and value and not _TIME.fullmatch(value):
            self._known.add(value)
            return MASK
        return MASK if type(value) is int and value > 999 and not has_counts else value

    def _by_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            # A short secret may well be spelt as the name of a field is.
            return {
                self._masked(key) if len(key) > 2 * LONG else key: self._by_value(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._by_value(item) for item in value]
        if type(value) is int and value > 99_999 and self._masked(str(value)) == MASK:
            return MASK
        if not isinstance(value, str):
            return value
        return MASK if is_hash(value) else self._masked(value)

    def _masked(self, text: str) -> str:
        text = mask_webhooks(mask_own_tokens(self._secrets().mask(text)))
        return _PASSWORD_IN_URL.sub(rf"\1{MASK}", text) if "@" in text else text

    def _secrets(self) -> KnownSecrets:
        while self._unindexed:
            value = self._unindexed.pop()
            if isinstance(value, dict | list | tuple):
                inner = value.values() if isinstance(value, dict) else value
                self._unindexed += (each for each in inner if len(str(each)) >= LONG)
                continue
            self._known.add(str(value))
            if isinstance(value, UUID):
                self._known.add(value.hex)
            elif (parsed := _parsed(value)) is not None:
                self._unindexed.append(parsed)
        return self._known


def current_mask() -> ResultMask | None:
    """That of the running call, if its tool is made from the site."""
    return _current.get()


def masked(result: JSON) -> JSON:
    """For code that leaves part of a result out, and so hides which values are secret."""
    mask = _current.get()
    return mask.result(result, None) if mask else result


def refuse_secrets_in(file: IO[bytes], name: str) -> None:
    """For a file that is to leave by a link, which also holds its name. Raises PermissionDenied."""
    if mask := _current.get():
        mask.refuse_secrets_in(file)
        mask.refuse_secrets_in(io.BytesIO(name.encode(errors="replace")))


def _as_text(value: Any) -> str:
    is_json = isinstance(value, dict | list)
    return json.dumps(value, sort_keys=True, default=str) if is_json else str(value)


def _parsed(text: Any) -> Any:
    """An object or an array, or None."""
    if isinstance(text, str) and text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError):
            return from_json(text)
    return None


def _pairs_in(text: str) -> Iterator[JSON]:
    for name in _NAME.finditer(text):
        if is_secret_key(name[1]):
            value = _QUOTED.match(text, name.end()) or _GENERATED.match(text, name.end())
            yield {name[1]: value and value[1]}


def _data_in(block: JSON) -> Any:
    return _parsed(block.get("text"))


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Overlapping pieces of a file, and of what is packed in it. A workbook is a zip file."""
    size = 0
    try:
        for member in _members(file):
            tail = b""
            while chunk := member.read(CHUNK):
                if (size := size + len(chunk)) > MAX_UNPACKED:
                    raise PermissionDenied("The file is too large to be searched for secrets.")
                yield tail + chunk
                tail = chunk[-4096:]
    except (EOFError, gzip.BadGzipFile, NotImplementedError, zipfile.BadZipFile, zlib.error):
        return  # It only began as an archive does, and has been searched as it is.


def _members(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    yield file
    file.seek(0)
    if file.read(2) == b"\x1f\x8b":
        file.seek(0)
        yield gzip.GzipFile(fileobj=file, mode="rb")
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            # The first flag marks a member that is encrypted.
            yield from (archive.open(each) for each in archive.infolist() if not each.flag_bits & 1)


_LEFT_OUT = object()


def _fitted(masked: Any, value: Any, schemas: list[Any], root: JSON) -> Any:
    """Where the output schema does not allow a mask, the value is null, or else is left out."""
    if masked == value:
        return value
    options = [option for schema in schemas for option in branches(schema, root)]
    if isinstance(masked, dict):
        fitted = {
            key: _fitted(item, value.get(key), [_member(each, key) for each in options], root)
            for key, item in masked.items()
            if key in value
        }
        return {key: item for key, item in fitted.items() if item is not _LEFT_OUT}
    if isinstance(masked, list):
        schemas = [option.get("items") for option in options]
        items = (_fitted(*pair, schemas, root) for pair in zip(masked, value, strict=True))
        return [item for item in items if item is not _LEFT_OUT]
    if any(value in choices_of(option) for option in options):
        return value  # The schema has published it.
    if any(_allows(option, masked) for option in options):
        return masked
    return None if any("null" in types_of(option) for option in options) else _LEFT_OUT


def _member(schema: JSON, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _allows(schema: JSON, text: str) -> bool:
    formats = (None, "password", "uri") if "://" in text else (None, "password")
    return (
        "string" in types_of(schema)
        and not schema.keys() & {"allOf", "const", "enum", "pattern"}
        and schema.get("format") in formats
        and schema.get("minLength", 0) <= len(text) <= schema.get("maxLength", len(text))
    )
