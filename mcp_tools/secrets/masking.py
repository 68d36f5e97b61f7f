"""Secrets that no schema declares: told by the name beside them, or by their shape."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from django.views.debug import SafeExceptionReporterFilter, get_default_exception_reporter_filter

from mcp_tools.conf import TOKEN_PREFIX

MASK = "********"

Hide = Callable[[str], str]

_DJANGO_NAMES = SafeExceptionReporterFilter.hidden_settings
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Words are also run together, as in "apikey" and "passwordhash".
_SECRET_WORD = re.compile(
    r"""api | jwt | sig | bearer | sessionid | \w*(?:authori[sz]ation|authentication)
    | \w*(?:auth|cookie|credential|key|pass|passphrase|passwd|password|pwd|secret|signature|token)
      (?:s|code|confirm|confirmation|data|hash|header|id|string|value)?""",
    re.VERBOSE,
)
_ORDINARY_WORD = re.compile(
    r"(?:don|hoc|hot|joc|lac|mon|tur|whis)keys?|keycode|(?:by|com|encom|over|sur|tres|under)pass"
)

# The capital tells a token from a long name in snake case.
_OWN_TOKEN = re.compile(rf"{TOKEN_PREFIX}(?=[\w-]{{0,42}}[A-Z])[\w-]{{43}}", re.ASCII)
_USER_IN_URL = re.compile(r"(://(?:[^\s/?#:]*:)?)([^\s/?#]+)(?=@)")
_HEADER = re.compile(r"(?:set-)?cookie|(?:proxy-)?authorization|(?:x|api)-[\w-]{1,60}", re.I)
# The value ends where a quoted shell argument does.
_HEADER_LINE = re.compile(rf"(?<![\w-])({_HEADER.pattern})(: *)((?:(?!['\"] -)[^\r\n])+)", re.I)
# A line of YAML, or an entry of a printed dict. In "password: This is required." nothing is secret.
_ENTRY = re.compile(
    r"""(?P<name>^[ \t-]*+[\w.-]{1,80}|["'][\w.-]{1,80}["']):[ \t]+
    (?: "(?P<double>(?:[^"\\\n]|\\.)++)"
      | '(?P<single>(?:[^'\\\n]|\\.)++)'
      | (?P<bare>[^\s"'{\[]\S*+)(?=[ \t\r]*$))""",
    re.MULTILINE | re.VERBOSE,
)
_PARAMETER = re.compile(r"(?<![\w.%\[\]-])[\w.%\[\]-]{1,80}=")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|[^\s&;#"']*""")


def is_secret_name(name: str) -> bool:
    """By whole words, so that `apiKey` is one and `keywords` is not."""
    if (_is_secret_name if len(name) < 100 else _has_secret_word)(name):
        return True
    # What the project has added to the names that its error reports hide.
    names = getattr(get_default_exception_reporter_filter(), "hidden_settings", _DJANGO_NAMES)
    return names is not _DJANGO_NAMES and any(
        not _DJANGO_NAMES.fullmatch(match[0]) for match in names.finditer(name)
    )


def is_secret_header(name: str) -> bool:
    return bool(_HEADER.fullmatch(name)) and is_secret_name(name)


def mask_text(text: str, hide: Hide = lambda secret: MASK) -> str:
    """Without our own tokens, or the credentials in a URL or a header, or beside their name."""
    if TOKEN_PREFIX in text:
        text = _OWN_TOKEN.sub(lambda match: hide(match[0]), text)
    if ":" in text:
        text = _USER_IN_URL.sub(lambda match: match[1] + hide(match[2]), text)
        text = _HEADER_LINE.sub(
            lambda line: line[1] + line[2] + hide(line[3]) if is_secret_name(line[1]) else line[0],
            text,
        )
        text = _ENTRY.sub(lambda entry: _mask_entry(entry, hide), text)
    return _mask_parameters(text, hide) if "=" in text else text


def unmasked(sent: Any, stored: Any) -> Any:
    """What was sent, with the stored value wherever it repeats a mask, also inside JSON.

    Raises ValueError for a mask that stands for nothing in the stored value.
    """
    if isinstance(sent, dict):
        stored = stored if isinstance(stored, dict) else {}
        return {key: unmasked(item, stored.get(key)) for key, item in sent.items()}
    if isinstance(sent, list):
        # In a list of another length, nothing tells which item a mask stands for.
        is_aligned = isinstance(stored, list | tuple) and len(stored) == len(sent)
        return [unmasked(item, stored[i] if is_aligned else None) for i, item in enumerate(sent)]
    if not (isinstance(sent, str) and MASK in sent):
        return sent
    if stored is not None and (sent == MASK or _is_masked_form(sent, str(stored))):
        return stored
    raise ValueError(
        f"{MASK} stands for a secret that was not shown. Send the whole value unchanged to keep "
        "it, or send a new value in full."
    )


def _is_masked_form(masked: str, text: str) -> bool:
    first, *middle, last = masked.split(MASK)
    position = len(first)
    for part in middle:
        if (found := text.find(part, position)) < 0:
            return False
        position = found + len(part)
    return text.startswith(first) and text.endswith(last, position)


def _mask_entry(entry: re.Match[str], hide: Hide) -> str:
    if not is_secret_name(entry["name"]):
        return entry[0]
    secret = entry["double"] or entry["single"] or entry["bare"]
    before, _, after = entry[0].rpartition(secret)
    return before + hide(secret) + after


def _mask_parameters(text: str, hide: Hide) -> str:
    kept, done, decoded = [], 0, 0
    for name in _PARAMETER.finditer(text):
        is_secret = name.start() >= done and is_secret_name(unquote(name[0]))
        if not is_secret and name.start() < decoded:
            continue
        value = _VALUE.match(text, name.end())
        assert value is not None
        decoded = value.end()
        if value[0] and (is_secret or _is_encoded_secret(value[0], hide)):
            kept += [text[done : name.end()], hide(value[0].strip("\"'"))]
            done = value.end()
    return "".join([*kept, text[done:]])


def _is_encoded_secret(value: str, hide: Hide) -> bool:
    """Such as a whole URL, with a token of its own, as the value of `next`."""
    if "%" not in value:
        return False
    plain = unquote(unquote(value)).replace("%", " ")  # Which also ends the recursion.
    return mask_text(plain, hide) != plain


def _has_secret_word(text: str) -> bool:
    words = {word.lower() for word in _WORD.findall(text)}
    return any(_SECRET_WORD.fullmatch(w) and not _ORDINARY_WORD.fullmatch(w) for w in words)


_is_secret_name = lru_cache(2048)(_has_secret_word)
