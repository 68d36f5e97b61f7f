"""Regular expressions as clients read them: as JavaScript, with the u flag.

A client that cannot compile a pattern drops the tool, or the whole server. So this knows a safe
part of the syntax, and gives up on everything else.
"""

import re

_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[pP]\{\w+\}|.)"
_TOKEN = re.compile(
    rf"(?P<escape>{_ESCAPE})"
    r"|(?P<set>\[\^?+(?:\\.|[^\]\\])+\])"
    r"|(?P<look>\(\?<?[=!])"
    r"|(?P<group>\((?:\?:|\?P?<[A-Za-z_]\w*>|(?!\?)))"
    r"|(?P<repeat>(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??)"
    r"|.",
    re.DOTALL,
)
_ANCHORS = {"^": "^", "$": "$", "|": "|", r"\A": "^", r"\Z": "$", r"\z": "$"}
_SYNTAX = r"^$\.*+?()[]{}|/"
_CATEGORY = r"\\(?:[dDsSwW]|[pP]\{[LMNPSZ][a-z]?\})"


class _Unportable(Exception):
    pass


def for_javascript(pattern: str, *, is_python: bool = True) -> str | None:
    """The pattern in a form that means the same to JavaScript, if it has one.

    One that was written for JSON Schema, and so not `is_python`, only has to compile.
    """
    parts: list[str] = []
    groups: list[str] = []
    can_repeat = False
    try:
        for token in _TOKEN.finditer(pattern):
            kind, text = token.lastgroup, token[0]
            if kind == "repeat" and not can_repeat:
                return None
            can_repeat = kind not in ("look", "group", "repeat") and text not in _ANCHORS
            if kind in ("look", "group"):
                groups.append(kind)
            elif text == ")":
                can_repeat = groups.pop() == "group"
            parts.append(_ANCHORS.get(text) or _translated(kind, text, is_python))
    except (_Unportable, IndexError):
        return None
    return None if groups else "".join(parts)


def _translated(kind: str | None, text: str, is_python: bool) -> str:
    if kind == "escape":
        return text if text in (r"\b", r"\B") and not is_python else _escape(text, is_python)
    if kind == "set":
        return _set(text, is_python)
    if kind == "group" and text.startswith("(?P"):
        return "("
    if text in ("(", "[", "{", "\\") and kind is None:
        raise _Unportable
    if text == "." and is_python:  # JavaScript's dot also stops at three other line ends.
        return r"[^\n]"
    return "\\" + text if text in ("]", "}") else text


def _escape(text: str, is_python: bool) -> str:
    letter = text[1]
    if letter in _SYNTAX or letter in "fnrtv" or (letter in "xu" and len(text) > 2):
        return text
    # In Python, \d, \s and \w take in all of Unicode.
    if not is_python and re.fullmatch(_CATEGORY, text):
        return text
    if letter.isalnum() or letter in "<>":  # To pydantic's engine, those two are word boundaries.
        raise _Unportable
    return letter


def _set(text: str, is_python: bool) -> str:
    bare = re.sub(r"\\.", "x", text[1:-1])
    if is_python and re.search(r"\[|&&|--|~~", bare):  # Pydantic's engine has set operations.
        raise _Unportable
    if re.search(rf"{_CATEGORY}-[^\]]|[^\[^\\]-{_CATEGORY}", text):
        raise _Unportable
    return re.sub(
        _ESCAPE, lambda found: found[0] if found[0] == r"\-" else _escape(found[0], is_python), text
    )
