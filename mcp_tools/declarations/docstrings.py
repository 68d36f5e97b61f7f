"""Split a docstring into the description and the parameters' descriptions.

An entry is cut out of the text only once it has a parameter to go to. Everything else reaches the
model just as its author wrote it.
"""

import inspect
import re
import textwrap
from collections.abc import Collection
from functools import partial

_TITLES = r"(?:Args|Arguments|Parameters|Params|Keyword Arg(?:ument)?s|Other Parameters)"
_INDENTED = r"(?:\n*[ \t]++.*\n)"

_GOOGLE = re.compile(rf"^(?P<title>{_TITLES}:[ \t]*\n)(?P<body>{_INDENTED}+)", re.M)
_GOOGLE_START = (
    r"(?:[-*•] +)?[`*]*(?P<names>\w+(?:, *\w+)*)[`*]*"
    r"(?: *\((?P<type>.*?)\))?(?: *:| +(?:--?|\u2013|\u2014) )"
)
# A NumPy entry is a name, then a type or an indented line. That tells it from later prose.
_NUMPY_ENTRY = re.compile(
    r"^\*{0,2}(?P<names>\w+(?:, *\w+)*)(?: *:(?P<type>.*)|(?=\n+[ \t]))\n"
    rf"(?P<text>{_INDENTED}*)",
    re.M,
)
_NUMPY = re.compile(
    rf"^(?P<title>{_TITLES}\n-{{3,}}\n)(?P<body>(?:\n*{_NUMPY_ENTRY.pattern})+)", re.M
)
_SPHINX_ENTRY = re.compile(
    r"^:(?:param|parameter|arg|argument|keyword) (?:(?P<type>[^:\n]*) )?(?P<names>\w+):"
    rf"(?P<text>.*\n{_INDENTED}*)",
    re.M,
)
_SPHINX_TYPE = re.compile(rf"^:type (?P<names>\w+):(?P<type>.*\n{_INDENTED}*)", re.M)

_TYPE_WORDS = (
    "bool|boolean|bytes|date|datetime|dict|float|int|integer|list|object|of|optional|or|set|str|"
    "string|time|timedelta|tuple"
)
# The schema states the type already. Anything else in its place, such as a unit, is kept.
_TYPE = re.compile(rf"(?:(?:\w+\.)*(?:{_TYPE_WORDS}|[A-Z][a-z]\w*|UUID)\b|[\s\[\],|.`])*+")


def split_docstring(docstring: str | None, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The description, and what the docstring says of each of the parameters in `names`."""
    found: dict[str, str] = {}
    take = partial(_take, names, found)
    text = inspect.cleandoc(docstring or "") + "\n"
    # cleandoc() flattens a section that starts on the docstring's first line.
    text = re.sub(rf"\A({_TITLES}:\n)((?:\S.*\n(?:[ \t].*\n)*)+)", _indent_section, text)
    text = _GOOGLE.sub(lambda s: _section(s, _google_entry(s["body"]).sub(take, s["body"])), text)
    text = _NUMPY.sub(lambda s: _section(s, _NUMPY_ENTRY.sub(take, s["body"])), text)
    text = _SPHINX_ENTRY.sub(take, text)
    text = _SPHINX_TYPE.sub(partial(_drop_type, found), text)
    return re.sub(r"\n{3,}", "\n\n", text).strip(), found


def _take(wanted: Collection[str], found: dict[str, str], entry: re.Match[str]) -> str:
    """Move an entry to its parameters, and return what is left of it."""
    names = [name.strip() for name in entry["names"].split(",")]
    if any(name not in wanted or name in found for name in names):
        return entry[0]
    text, kind = entry["text"], (entry["type"] or "").strip()
    if not _TYPE.fullmatch(kind) or (" " in kind and not text.strip()):
        text = f"{text} ({kind})" if text.strip() else kind
    found.update(dict.fromkeys(names, " ".join(text.split())))
    return ""


def _drop_type(found: Collection[str], entry: re.Match[str]) -> str:
    is_needless = entry["names"] in found and _TYPE.fullmatch(entry["type"])
    return "" if is_needless else entry[0]


def _google_entry(body: str) -> re.Pattern[str]:
    """An entry runs until the next one starts, at the indentation of the first."""
    first_line = body.lstrip("\n")
    indent = first_line[: len(first_line) - len(first_line.lstrip())]
    another = indent + re.sub(r"\?P<\w+>", "?:", _GOOGLE_START)
    return re.compile(rf"^{indent}{_GOOGLE_START}(?P<text>.*\n(?:(?!{another}).*\n)*)", re.M)


def _section(section: re.Match[str], left: str) -> str:
    return section["title"] + left if left.strip() else ""


def _indent_section(section: re.Match[str]) -> str:
    return section[1] + textwrap.indent(section[2], "    ")
