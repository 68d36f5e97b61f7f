"""Reading a Python callable: what it wraps, its annotations and its docstring."""

import inspect
import operator
import re
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Annotated, Any, Literal, get_args, get_origin

import typing_extensions
from django.utils.functional import Promise
from typing_inspection.typing_objects import is_newtype, is_typealiastype

# Functions, under their decorators and partials


def source_of(func: Any) -> Any:
    """The plain function at the bottom."""
    *_, source = _layers(func)
    return source


def signature_of(func: Any) -> inspect.Signature:
    """The parameters that are left once the partials have filled theirs."""
    if not any(isinstance(layer, partial) for layer in _layers(func)):
        return inspect.signature(func)
    # inspect follows __wrapped__, which update_wrapper() points past the partial.
    if not isinstance(func, partial):
        return getattr(func, "__signature__", None) or signature_of(_inner(func))

    def stand_in() -> None: ...

    stand_in.__signature__ = signature_of(func.func)  # type: ignore[attr-defined]
    signature = inspect.signature(partial(stand_in, *func.args, **func.keywords))
    left = [each for name, each in signature.parameters.items() if name not in func.keywords]
    return signature.replace(parameters=left)


def frozen_names(func: Any) -> set[str]:
    """The arguments that partials have filled, and that a caller must not send through **kwargs."""
    names: set[str] = set()
    for layer in _layers(func):
        if isinstance(layer, partial):
            names |= layer.keywords.keys()
            names |= signature_of(layer.func).parameters.keys() - signature_of(layer).parameters
    return names


def docstring_of(func: Any) -> str | None:
    """The outermost one. That of an object's __call__ is preferred to that of its class."""
    layers = list(_layers(func))
    own = [each for each in layers if inspect.isroutine(each) or "__doc__" in _attributes(each)]
    docstrings = (each.__doc__ for each in (*own, *layers))
    return next((text for text in docstrings if text and text != partial.__doc__), None)


def yields(func: Callable[..., Any]) -> bool:
    """Whether a call is sure to give a generator. A decorator may well make a list of one."""
    while isinstance(func, partial):
        func = func.func
    called = func if inspect.isroutine(func) else type(func).__call__
    return inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called)


def _layers(func: Any) -> Iterator[Any]:
    while func is not None:
        yield func
        func = _inner(func)


def _inner(func: Any) -> Any:
    if isinstance(func, partial):
        return func.func
    if hasattr(func, "__wrapped__"):
        return func.__wrapped__
    return None if hasattr(func, "__qualname__") else type(func).__call__


def _attributes(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})


# Annotations

_QUALIFIERS = (typing.NotRequired, typing.Required, typing_extensions.ReadOnly)


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """With the names that it has as text looked up. Raises NameError."""
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, namespace, include_extras=True)["value"]


def unaliased(annotation: Any) -> Any:
    """What a `type` alias or a NewType stands for. Any other annotation stays as it is."""
    if is_newtype(annotation):
        return unaliased(annotation.__supertype__)
    alias = get_origin(annotation) or annotation
    if not is_typealiastype(alias):
        return annotation
    value = alias.__value__
    with suppress(NameError):  # Pydantic reports a name that is missing.
        module = sys.modules.get(alias.__module__ or "")
        value = resolve(value, {**getattr(module, "__dict__", {}), alias.__name__: alias})
    given: dict[Any, Any] = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
    if isinstance(value, typing.TypeVar):
        value = given.get(value, value)
    elif given and (parameters := getattr(value, "__parameters__", ())):
        value = value[tuple(given.get(each, each) for each in parameters)]
    return unaliased(value)


def bare(annotation: Any) -> Any:
    """The type itself, under any aliases and Annotated."""
    annotation = unaliased(annotation)
    return bare(get_args(annotation)[0]) if get_origin(annotation) is Annotated else annotation


def mentions(annotation: Any, test: Callable[[Any], bool], skipping: Any = Literal) -> bool:
    """Whether the annotation, or a type among its arguments, passes the test."""
    waiting, seen = [annotation], []
    while waiting:
        if (current := waiting.pop()) in seen:  # An alias may be recursive.
            continue
        seen.append(current)
        current = bare(current)
        if test(get_origin(current) or current):
            return True
        if get_origin(current) not in (Literal, skipping):
            waiting += get_args(current)
    return False


def note_in(metadata: Iterable[Any]) -> str:
    """The description that Annotated[..., "text"] or Annotated[..., Doc("text")] gives."""
    notes = [
        each.documentation if isinstance(each, typing_extensions.Doc) else each for each in metadata
    ]
    return " ".join(str(note) for note in notes if isinstance(note, str | Promise))


def field_note(hint: Any) -> str:
    """The note on a type, or on one that it wraps, as `Annotated[str, "text"] | None` does."""
    hint = unaliased(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return note_in(arguments[1:]) or field_note(arguments[0])
    is_optional = origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),)
    return field_note(arguments[0]) if is_optional or origin in _QUALIFIERS else ""


def inner_notes(hint: Any) -> str:
    """The other notes in a type, such as those on a list's items, each with what it describes."""
    waiting, seen, notes = [hint], [], {}
    while waiting:
        if (current := unaliased(waiting.pop(0))) in seen:  # An alias may be recursive.
            continue
        seen.append(current)
        origin, arguments = get_origin(current), get_args(current)
        if origin is Annotated:
            notes[note_in(arguments[1:])] = getattr(bare(current), "__name__", "value")
        if origin is not Literal:
            waiting += arguments[:1] if origin is Annotated else arguments
    known = ("", field_note(hint))
    text = "; ".join(f"{kind}: {note}" for note, kind in notes.items() if note not in known)
    return f"({text})" if text else ""


def readable(annotation: Any) -> Any:
    """The annotation as pydantic can read it: on Python 3.11 it refuses typing.TypedDict."""
    if sys.version_info >= (3, 12):
        return annotation
    return _with_rebuilt_typed_dicts(annotation, ())


def typed_dict(name: str, fields: dict[str, Any], *, extras: Any = None) -> Any:
    options = {} if extras is None else {"extra_items": extras}
    return typing_extensions.TypedDict(name, fields, **options)  # type: ignore[operator]


def _with_rebuilt_typed_dicts(annotation: Any, aliases: tuple[Any, ...]) -> Any:
    if typing.is_typeddict(annotation):
        return _rebuild_typed_dict(annotation)
    if (value := unaliased(annotation)) is not annotation and annotation not in aliases:
        changed = _with_rebuilt_typed_dicts(value, (*aliases, annotation))
        return annotation if changed is value else changed
    arguments = get_args(annotation)
    changed = tuple(_with_rebuilt_typed_dicts(each, aliases) for each in arguments)
    if all(map(operator.is_, arguments, changed)):
        return annotation
    origin = get_origin(annotation)
    if origin is types.UnionType:
        return reduce(operator.or_, changed)
    return origin[changed if len(changed) > 1 else changed[0]]


@cache
def _rebuild_typed_dict(original: Any) -> Any:
    fields = {}
    for name, hint in typing.get_type_hints(original, include_extras=True).items():
        is_marked = get_origin(hint) in (typing.Required, typing.NotRequired)
        if name in original.__optional_keys__ and not is_marked:
            fields[name] = typing.NotRequired[readable(hint)]
        else:
            fields[name] = readable(hint)
    rebuilt = typed_dict(original.__name__, fields)
    rebuilt.__doc__ = original.__doc__
    return rebuilt


# Docstrings, in the styles of Google, NumPy and Sphinx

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
    """The description, and what the docstring says of each of the parameters in `names`.

    An entry is cut out of the text only once it has a parameter to go to. Everything else reaches
    the model just as its author wrote it.
    """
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
