"""Type annotations, with their aliases opened and their notes read."""

import operator
import sys
import types
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, reduce
from typing import Annotated, Any, Literal, get_args, get_origin

import typing_extensions
from django.utils.functional import Promise
from typing_inspection.typing_objects import is_newtype, is_typealiastype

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
