"""Masking text: known secrets, and those told by their shape or by the name beside them."""

import html
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from django.contrib.auth.hashers import get_hashers_by_algorithm
from django.views.debug import SafeExceptionReporterFilter, get_default_exception_reporter_filter

from mcp_tools.conf import TOKEN_PREFIX
from mcp_tools.secrets.policy import is_secret_key, words_of

MASK = "********"

SHORT = 4  # A secret of fewer characters would be found inside all sorts of words.
LONG = 8  # From this length on, a secret is not found by chance, even inside a word.
PART = 12  # Nor is this much of the start of one.

Hide = Callable[[str], str]

_DJANGO_NAMES = SafeExceptionReporterFilter.hidden_settings
# Words are also run together, as in "apikey" and "passwordhash".
_SECRET_WORD = re.compile(
    r"""api | jwt | psk | sig | bearer | sessionid | \w*(?:authori[sz]ation|authentication)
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
FOLD = r"[ \t]*+\r?\n[ \t]++(?![\w.-]{1,80}:\s)"  # A value goes on in a line that has no name.
# The value ends where a quoted shell argument does.
_HEADER_LINE = re.compile(
    rf"(?<![\w-])({_HEADER.pattern})(: *)"
    rf"((?:(?:Bearer|Basic|Token)?{FOLD})?(?:(?!['\"] -)[^\r\n])+)",
    re.IGNORECASE,
)
# Whoever has a webhook's address can post to it, as in Slack, Discord, Teams and Mattermost.
_WEBHOOK = re.compile(
    r"(://(?:hooks\.[\w.-]{1,200}+|[\w.:-]{1,200}+(?:/[\w.@-]{1,200}+){0,6}?"
    r"/(?:incoming)?(?:web)?hooks?))(/[\w.@/-]{1,500}+…?)",
    re.IGNORECASE,
)
# A part of its path that is no slug, number or UUID. A list's column may have cut it short.
_CODE = re.compile(
    r"""(?<=/) (?=[\w-]{20} | [\w-]{8,}+(?:…|\.{3}))
    (?: (?=[\w-]*?[A-Z]) (?=[\w-]*?[a-z]) (?!(?:[A-Za-z][a-z]++[_-]?)++(?!\w)) [\w-]++
      | (?=\w*?\d) (?=\w*?[A-Za-z]) [^\W_]++ (?![\w-]))""",
    re.VERBOSE,
)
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

_PLAIN = re.compile(r"[\w.-]*", re.ASCII)
_RANDOM = re.compile(rf"(?<![\w+-])(?=[\w+-]*\d)[\w+-]{{{PART},}}", re.ASCII)
_HOST = re.compile(r"://[^\s/?#@]*(?=[/?#]|$)")
_INDEXED = 14  # More than the 13 characters that end every time-based UUID of one machine.
_FEW = 50  # A regular expression is quicker for so many, but it tries each in turn.
_ELLIPSIS = re.compile(r"…|\.\.\.|\*\*")
_TOKEN = re.compile(r"[\w+/=$-]{1,500}")


class KnownSecrets:
    """Finds any number of secrets in a text, in time that is linear in the text.

    A list's column often cuts a value short, so the start of one counts too, and so does its end.
    """

    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._has_spaces = False
        self._openings: set[str] = set()  # Whatever is found begins with one of these.
        self._starts: set[str] = set()  # Those, cut to one length.
        self._pattern: re.Pattern[str] | None = None  # Of those starts.
        self._lengths: dict[str, set[int]] = {}  # Those of the secrets that begin with each text.
        self._cuttable: dict[str, int] = {}  # The length of the longest that begins so.

    def add(self, secret: str) -> None:
        if secret in self._whole or len(secret.strip("* •")) < SHORT:
            return
        self._pattern, self._has_spaces = None, self._has_spaces or " " in secret
        # How a URL or JSON text begins is no secret: what is random in it is.
        parts = _RANDOM.findall(_HOST.sub(" ", secret))
        if "://" not in secret and not secret.startswith(("{", "[")):
            parts.append(secret)
        for part in parts:
            for start in (part[:size] for size in (LONG, PART) if size < len(part)):
                self._cuttable[start] = max(len(part), self._cuttable.get(start, 0))
        ends = filter(_RANDOM.fullmatch, (part[-_INDEXED:] for part in parts))
        for form in {*forms_of(secret), *parts, *ends}:
            if len(form) >= SHORT:
                self._whole.add(form)
                self._openings.add(form[:LONG])
                self._starts.add(form[:SHORT])
                start = form[: SHORT if len(form) < _INDEXED else _INDEXED]
                self._lengths.setdefault(start, set()).add(len(form))

    def mask(self, text: str) -> str:
        kept, done = list[str](), 0
        for start, end in self.find(text):
            kept += [text[done:start], MASK]
            done = end
        text = "".join([*kept, text[done:]]) if kept else text
        return self._mask_folded(text) if self._has_spaces and "\n" in text else text

    def _mask_folded(self, text: str) -> str:
        """YAML and mail break a long line at a space, which may be inside a secret."""
        unfolded = re.sub(r"\s*\n\s*", " ", text)
        for secret in {unfolded[start:end] for start, end in self.find(unfolded)}:
            text = re.sub(r"\s+".join(map(re.escape, secret.split())), MASK, text)
        return text

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each begins and ends, in order."""
        if len(self._openings) <= _FEW and not any(_has(text, each) for each in self._openings):
            return  # As for most text, which then needs no pattern to be compiled and run.
        start = self._next_candidate(text, 0)
        while start >= 0:
            if end := max(self._end_of_whole(text, start), self._end_of_part(text, start)):
                yield start, end
            start = self._next_candidate(text, end or start + 1)

    def _next_candidate(self, text: str, position: int) -> int:
        starts = self._starts
        if len(starts) > _FEW:
            places = range(position, len(text) - SHORT + 1)
            return next((at for at in places if text[at : at + SHORT] in starts), -1)
        self._pattern = self._pattern or re.compile("|".join(map(re.escape, starts)) or "(?!)")
        return match.start() if (match := self._pattern.search(text, position)) else -1

    def _end_of_whole(self, text: str, start: int) -> int:
        starts = (text[start : start + size] for size in (SHORT, _INDEXED))
        ends = {start + length for each in starts for length in self._lengths.get(each, ())}
        for end in sorted(ends, reverse=True):
            is_there = end <= len(text) and text[start:end] in self._whole
            if is_there and (end - start >= LONG or _is_a_word(text, start, end)):
                return end
        return 0

    def _end_of_part(self, text: str, start: int) -> int:
        """Only a fixed start is compared, or the mask would confirm a guess letter by letter."""
        length = self._cuttable.get(text[start : start + LONG], 0)
        if length and (cut := _ELLIPSIS.search(text, start + LONG, start + min(length, 200) + 2)):
            return cut.start()
        length = self._cuttable.get(text[start : start + PART], 0)
        word = _TOKEN.match(text, start, start + length)
        return word.end() if word and PART <= len(word[0]) < length else 0


def forms_of(secret: str) -> list[str]:
    """The ways in which other text may repeat it."""
    if _PLAIN.fullmatch(secret):
        return [secret]
    as_json = [json.dumps(secret, ensure_ascii=each)[1:-1] for each in (True, False)]
    as_markup = [html.escape(secret), html.escape(secret, quote=False)]
    in_url = [quote(secret, safe="", errors="replace"), quote_plus(secret, errors="replace")]
    as_csv = secret.replace('"', '""')
    return [secret, secret.strip(), repr(secret)[1:-1], *as_json, *as_markup, *in_url, as_csv]


def _has(text: str, part: str) -> bool:
    """In a long text, one character is found, or ruled out, many times as fast as several."""
    return (len(text) < 2_000 or all(map(text.__contains__, part))) and part in text


def _is_a_word(text: str, start: int, end: int) -> bool:
    return not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())


def is_secret_name(name: str) -> bool:
    """For what a client sends. It is wider than the policy: a mask in the log breaks nothing."""
    if (_is_secret_name if len(name) < 100 else _has_secret_word)(name):
        return True
    # What the project has added to the names that its error reports hide.
    names = getattr(get_default_exception_reporter_filter(), "hidden_settings", _DJANGO_NAMES)
    return names is not _DJANGO_NAMES and any(
        not _DJANGO_NAMES.fullmatch(match[0]) for match in names.finditer(name)
    )


def is_secret_header(name: str) -> bool:
    return bool(_HEADER.fullmatch(name)) and is_secret_name(name)


def is_secret_entry(name: str, value: Any) -> bool:
    """In an object. A cookie is told by its value too, as a shop may sell the other kind."""
    is_cookie = name.lower() in ("cookie", "set-cookie") and isinstance(value, str) and "=" in value
    return is_cookie or is_secret_key(name)


def is_hash(value: Any) -> bool:
    """Of a password, as Django stores one."""
    if not isinstance(value, str) or value.count("$") < 2:
        return False
    return value.partition("$")[0] in get_hashers_by_algorithm()


def mask_own_tokens(text: str, hide: Hide = lambda secret: MASK) -> str:
    return _OWN_TOKEN.sub(lambda match: hide(match[0]), text) if _has(text, TOKEN_PREFIX) else text


def mask_webhooks(text: str, hide: Hide = lambda secret: MASK) -> str:
    def masked(url: re.Match[str]) -> str:
        return url[1] + _CODE.sub(lambda code: hide(code[0]), url[2])

    return _WEBHOOK.sub(masked, text) if _has(text, "://") else text


def mask_text(text: str, hide: Hide = lambda secret: MASK) -> str:
    """Without our own tokens, or the credentials in a URL or a header, or beside their name."""
    text = mask_own_tokens(text, hide)
    if ":" in text:
        text = _USER_IN_URL.sub(lambda match: match[1] + hide(match[2]), text)
        text = mask_webhooks(text, hide)
        text = _HEADER_LINE.sub(
            lambda line: line[1] + line[2] + hide(line[3]) if is_secret_name(line[1]) else line[0],
            text,
        )
        text = _ENTRY.sub(lambda entry: _mask_entry(entry, hide), text)
    return _mask_parameters(text, hide) if "=" in text else text


def secrets_in(value: Any, name: str = "") -> list[str]:
    """The credentials that a value of an ordinary field holds, as JSON or as text."""
    if isinstance(value, dict):
        inherited = name if is_secret_key(name) else ""
        return [each for key, item in value.items() for each in secrets_in(item, inherited or key)]
    if isinstance(value, list):
        return [each for item in value for each in secrets_in(item, name)]
    if not isinstance(value, str):
        return []
    if is_secret_entry(name, value):
        return [value]
    with suppress(ValueError, RecursionError):
        if value.lstrip().startswith(("{", "[")):
            return secrets_in(json.loads(value))
    found: list[str] = []
    mask_text(value, lambda secret: found.append(secret) or MASK)  # type: ignore[func-returns-value]
    return found


def has_mask(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_mask, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and MASK in value


def unmasked(sent: Any, stored: Any) -> Any:
    """What was sent, with the stored value wherever it repeats a mask, also inside JSON.

    Raises ValueError for a mask that stands for nothing in the stored value.
    """
    if isinstance(sent, dict):
        stored = stored if isinstance(stored, dict) else {}
        return {key: unmasked(item, stored.get(key)) for key, item in sent.items()}
    if isinstance(sent, list):
        olds = _counterparts(sent, list(stored) if isinstance(stored, list | tuple) else [])
        return [unmasked(item, old) for item, old in zip(sent, olds, strict=True)]
    if not (isinstance(sent, str) and MASK in sent):
        return sent
    if stored is not None and (sent == MASK or _is_masked_form(sent, str(stored))):
        return stored
    raise ValueError(
        f"{MASK} stands for a secret that was not shown. Send the whole value unchanged to keep "
        "it, or send a new value in full."
    )


def _counterparts(sent: list[Any], stored: list[Any]) -> Iterator[Any]:
    """For each item, the stored one that it stands for, wherever it has moved to, or None."""
    is_in_place = (
        len(sent) == len(stored)
        and has_mask(sent)
        and sum(not _stands_for(item, old) for item, old in zip(sent, stored, strict=True)) <= 1
    )
    for index, item in enumerate(sent):
        if not has_mask(item):
            same = []
        elif isinstance(item, dict) and item.get("id") is not None:
            same = [old for old in stored if isinstance(old, dict) and old.get("id") == item["id"]]
        elif is_in_place:
            same = [stored[index]]
        else:
            same = [old for old in stored if _stands_for(item, old)]
        yield same[0] if len(same) == 1 else None


def _stands_for(sent: Any, stored: Any) -> bool:
    with suppress(ValueError):
        return bool(unmasked(sent, stored) == stored)
    return False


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
    words = set(words_of(text))
    return any(_SECRET_WORD.fullmatch(w) and not _ORDINARY_WORD.fullmatch(w) for w in words)


_is_secret_name = lru_cache(2048)(_has_secret_word)
