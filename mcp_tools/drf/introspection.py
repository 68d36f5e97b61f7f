"""What can be learnt of a view outside any call: from a fake instance, and from its source.

DRF has no declaration for `request.query_params.get("text")`, nor for which serializer a custom
action validates with, and a wrong guess would make the tool impossible to call.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from tokenize import TokenError
from typing import Any

from django import db
from django.contrib.auth.models import AnonymousUser
from django.db.models import QuerySet
from django.db.models.base import ModelBase
from rest_framework import decorators, generics, mixins, serializers
from rest_framework.generics import GenericAPIView
from rest_framework.views import APIView

from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action, declared_model
from mcp_tools.drf.authentication import sign_in_problem
from mcp_tools.drf.dispatch import Payload, match_for, request_for
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request, unsaved_user
from mcp_tools.stock import module_of


def stand_in_contexts() -> Iterator[Context]:
    """Whom to describe a serializer for: nobody or, if it needs a user, one who is not stored."""
    yield Context(make_request(AnonymousUser()), LATEST.name, Client())
    yield Context(make_request(unsaved_user()), LATEST.name, Client())


def make_view(action: Action, context: Context, auth: Any) -> Any:
    """An instance as it is when dispatch() begins."""
    function: Any = action.view_function
    view, payload = function.cls(**function.initkwargs), Payload()
    request = request_for(action, context, payload, auth)
    request.resolver_match = match_for(action, payload)
    if action.is_of_viewset:
        view.action_map = {action.method: action.name}
    view.args, view.kwargs, view.format_kwarg = (), request.resolver_match.kwargs, None
    view.request = request
    view.request = wrapped = view.initialize_request(request, **view.kwargs)
    negotiated = view.perform_content_negotiation(wrapped, force=True)
    wrapped.accepted_renderer, wrapped.accepted_media_type = negotiated
    wrapped.version, wrapped.versioning_scheme = view.determine_version(wrapped, **view.kwargs)
    return view


def fake_views(action: Action) -> Iterator[Any]:
    for context in stand_in_contexts():
        view = make_view(action, context, None)
        view.swagger_fake_view = True  # How a view knows that it is only being described.
        yield view


def described_view(action: Action) -> Any:
    """The first fake view whose serializer can be built, or else the last."""
    for view in fake_views(action):
        with suppress(Exception):
            if hasattr(view, "get_serializer"):
                _ = view.get_serializer().fields
            break
    return view


def model_of(view: Any) -> Any:
    if isinstance(getattr(view, "queryset", None), QuerySet):
        return view.queryset.model
    with suppress(Exception):
        return view.get_queryset().model
    with suppress(Exception):
        return view.filterset_class._meta.model or view.get_serializer_class().Meta.model
    with suppress(Exception):
        return view.get_serializer_class().Meta.model
    return declared_model(type(view))


def models_of(action: Action) -> list[Any]:
    """That of its rows, and that of its serializer. A view is built only if it declares neither."""
    serializer = action.serializer or action.routed_setting("serializer_class")
    holders = (action.routed_setting("queryset"), getattr(serializer, "Meta", None), action.viewset)
    found = [getattr(each, "model", None) for each in holders]
    if not any(found) and issubclass(action.viewset, GenericAPIView):
        with suppress(Exception):
            found = [model_of(view) for view in fake_views(action)]
    return [each for each in found if isinstance(each, ModelBase)]


def sign_in_problem_of(action: Action) -> str:
    """Where the view's choice of authenticators needs a real request, each call decides."""
    classes = action.routed_setting("authentication_classes")
    is_declared = action.viewset.get_authenticators is APIView.get_authenticators
    if not (is_declared and isinstance(classes, list | tuple)):
        try:
            view = next(fake_views(action))
            view.request = view.request._request
            vars(view).pop("action", None)  # DRF sets it only once it has the authenticators.
            classes = [type(each) for each in view.get_authenticators()]
        except Exception:
            return ""
    classes = [each if isinstance(each, type) else type(each()) for each in classes]
    return sign_in_problem(classes, action.authenticators)


_sound: set[tuple[Any, ...]] = set()


def looks_sound(action: Action) -> bool:
    """Whether its serializer can be built. Raises db.Error, which says nothing about the view."""
    viewset = action.viewset
    if not issubclass(viewset, GenericAPIView):
        return False
    chooses = viewset.get_serializer_class is not GenericAPIView.get_serializer_class
    # Actions with the same serializer stand or fall together, so one look serves them all.
    serializer = action.serializer or action.setting("serializer_class")
    needs_model = action.name == "list" and viewset.queryset is None  # For its filters.
    kin = (viewset, action.version, serializer, chooses and action.name, needs_model)
    try:
        if kin in _sound or any(_builds(view, needs_model) for view in fake_views(action)):
            _sound.add(kin)
    except db.Error:
        raise
    except Exception:
        return False
    return kin in _sound


def _builds(view: Any, needs_model: bool) -> bool:
    try:
        _ = view.get_serializer().fields
        if needs_model:
            _ = view.get_serializer_class().Meta.model
    except db.Error:
        raise
    except Exception:
        return False
    return True


VIEWS_OWN: Any = object()  # Stands for whatever get_serializer() gives.

_PARTS = {
    "query_params": "query",
    "GET": "query",
    "data": "body",
    "POST": "body",
    "body": "body",
    "FILES": "files",
}
_OWN_MAKERS = {"self.get_serializer", "self.serializer_class", "self.get_serializer_class()"}
# DRF calls these for every action.
_HOOKS = ("dispatch", "initialize_request", "initial", "finalize_response")
_FOLLOWED = (ast.Assign, ast.Attribute, ast.Call, ast.Compare, ast.keyword)
_LIBRARIES = ("rest_framework", "django_filters")
_MAX_DEPTH = 4  # Of functions that hand the request on to one another.

Slot = int | str  # Where a call has the request: a position, or a keyword.


@dataclass
class Usage:
    # By part of the request: each key that is read, and whether as a list.
    keys: dict[str, dict[str, bool]] = field(
        default_factory=lambda: {"query": {}, "body": {}, "files": {}}
    )
    opaque: set[str] = field(default_factory=set)  # The parts that are also used in other ways.
    attributes: set[str] = field(default_factory=set)  # Of the request, by which it reads them.
    # Each is a serializer class, or the name of the view's attribute for one, with its `many`.
    validators: set[tuple[Any, bool]] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)  # The view's attributes that are reached.
    handed: set[tuple[str, Slot]] = field(default_factory=set)  # Its methods that get the request.

    def note(self, part: str, keys: dict[str, bool]) -> None:
        for key, many in keys.items():
            self.keys[part][key] = many or self.keys[part].get(key, False)

    def absorb(self, other: "Usage") -> None:
        for part, keys in other.keys.items():
            self.note(part, keys)
        self.opaque |= other.opaque
        self.attributes |= other.attributes
        self.validators |= other.validators


def usage_of(viewset: type, action: str, helpers: list[Any]) -> Usage:
    """Follows the action through the view's own methods. `helpers` are filters and permissions."""
    usage, around = Usage(), Usage()
    _follow(usage, viewset, action, frozenset([0]))
    _resolve_validators(usage, viewset)
    for hook in _HOOKS:
        _follow(around, viewset, hook, frozenset([0]))
    usage.note("query", around.keys["query"])
    for helper in helpers:
        for name in ("filter_queryset", "has_permission"):
            function = getattr(helper, name, None)
            is_library = module_of(function).startswith(_LIBRARIES)
            if function and not is_library:
                usage.note("query", _read(function, frozenset([1])).keys["query"])
    return usage


@cache
def input_usage(serializer: type) -> Usage:
    """What a serializer's own code takes from its raw input, as the part "body"."""
    usage = Usage()
    for base in serializer.__mro__:
        if base.__module__.startswith("rest_framework."):
            continue
        for name, member in vars(base).items():
            if function := _function_behind(member):
                _read_input(usage, name, inspect.unwrap(function))
    return usage


def is_drfs(method: Any) -> bool:
    """Or ours. @extend_schema_view wraps a method without changing what it does."""

    def written_in(function: Any) -> str:
        return str(getattr(function, "__globals__", {}).get("__name__"))

    method = inspect.unwrap(method, stop=lambda f: not written_in(f).startswith("drf_spectacular."))
    return written_in(method).startswith((mixins.__name__, generics.__name__, "mcp_tools."))


def api_view_function(handler: Any) -> Any:
    """The function that @api_view made this method for, or None."""
    handler = inspect.unwrap(handler)
    if getattr(handler, "__module__", "") != decorators.__name__:
        return None
    return inspect.getclosurevars(handler).nonlocals.get("func")


@cache
def parsed(function: Any) -> ast.Module | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TokenError, TypeError):
        return None


def list_read_by(function: Any) -> tuple[str, bool] | None:
    """What a filter's function splits its value on, and whether it makes each item an integer."""
    if (tree := parsed(function)) is None:
        return None
    value = re.escape([*inspect.signature(function).parameters][-1])
    source = ast.unparse(tree)
    if not (split := re.search(rf"\b{value}\)?(?:\.strip\(\))?\.split\('([,|])'\)", source)):
        return None
    each = rf"(?:int\(\w+(?:\.strip\(\))?\) for \w+ in |map\(int, )(?:str\()?{re.escape(split[0])}"
    return split[1], re.search(each, source) is not None


def _read_input(usage: Usage, name: str, function: Any) -> None:
    is_given_input = name in ("to_internal_value", "run_validation")
    if not is_given_input and "initial_data" not in function.__code__.co_names:
        return
    if (tree := parsed(function)) is None:
        usage.opaque.add("body")
        return
    names = ["self.initial_data"]
    if is_given_input:
        names += list(inspect.signature(function).parameters)[1:2]
    parents = _parents_in(tree)
    for node in _attributes_and_names(tree):
        is_read = ast.unparse(node) in names and isinstance(getattr(node, "ctx", None), ast.Load)
        if is_read and not calls_super(parents[node], name):
            _read_part(usage, node, "body", parents)


def calls_super(node: Any, name: str) -> bool:
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return re.fullmatch(rf"super\(.*\)\.{name}", called) is not None


def _resolve_validators(usage: Usage, viewset: type) -> None:
    for name, many in [each for each in usage.validators if isinstance(each[0], str)]:
        usage.validators.remove((name, many))
        _note_validator(usage, getattr(viewset, name, None), many)


def _follow(usage: Usage, viewset: type, name: str, slots: frozenset[Slot]) -> None:
    handed = {(name, slot) for slot in slots}
    if name in usage.calls and handed <= usage.handed:
        return
    usage.calls.add(name)
    usage.handed |= handed
    for base in viewset.__mro__:
        member = vars(base).get(name)
        if not (function := _function_behind(member)):
            continue
        if plain := api_view_function(function):
            usage.absorb(_read(inspect.unwrap(plain), slots))
            return
        is_drf = function.__module__.startswith("rest_framework.")
        if is_drf and function.__module__ not in (mixins.__name__, generics.__name__):
            return
        shift = 0 if isinstance(member, staticmethod) else 1
        own_slots = frozenset(slot + shift if isinstance(slot, int) else slot for slot in slots)
        own = _read(inspect.unwrap(function), own_slots)
        if function.__module__ != generics.__name__:  # Which only passes the request along.
            usage.absorb(own)
        for other in sorted(own.calls - {"super"}):
            _follow(usage, viewset, other, frozenset(s for n, s in own.handed if n == other))
        if "super" not in own.calls:
            return


def _function_behind(member: Any) -> Any:
    """That of a method, a property or a cached property."""
    for attribute in ("fget", "func", "__func__"):
        member = getattr(member, attribute, member)
    return member if inspect.isfunction(member) else None


@cache
def _read(function: Any, slots: frozenset[Slot], depth: int = 0) -> Usage:
    tree = parsed(function)
    if tree is None or depth > _MAX_DEPTH:
        return Usage(opaque={"query", "body"})
    usage, requests = Usage(), _names_for_request(function, tree, slots)
    parents = _parents_in(tree)
    for node in _attributes_and_names(tree):
        text, parent = ast.unparse(node), parents[node]
        if text == "super":
            usage.calls.add("super")
        elif text in requests:
            usage.calls.add("request")
            if isinstance(parent, ast.Attribute) and parent.attr in _PARTS:
                usage.attributes.add(parent.attr)
                _read_part(usage, parent, _PARTS[parent.attr], parents)
            elif depth and not isinstance(parent, _FOLLOWED):  # Such as a serializer's context.
                usage.opaque |= {"query", "body"}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()"):
            usage.calls.add(node.attr)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        _read_validation(usage, call, function, requests)
        _read_handover(usage, call, function, requests, depth)
    return usage


def _names_for_request(function: Any, tree: ast.AST, slots: frozenset[Slot]) -> set[str]:
    parameters = list(inspect.signature(function).parameters)
    names = {"request", "self.request"}
    names |= {name for index, name in enumerate(parameters) if slots & {index, name}}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            value = ast.unparse(node.value)
            if value in names or value.startswith("super().initialize_request("):
                names |= {ast.unparse(target) for target in node.targets}
    return names


def _parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _attributes_and_names(tree: ast.AST) -> Iterator[ast.expr]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Name))


def _read_part(usage: Usage, use: ast.AST, part: str, parents: dict[ast.AST, ast.AST]) -> None:
    match parents[use], parents[parents[use]]:
        case ast.Subscript(slice=ast.Constant(str(key))), _:
            usage.note(part, {key: False})
        case ast.Compare(left=ast.Constant(str(key))), _:
            usage.note(part, {key: False})
        case ast.Attribute(attr="get" | "getlist" as how), ast.Call(
            args=[ast.Constant(str(key)), *_]
        ):
            usage.note(part, {key: how == "getlist"})
        case ast.keyword(arg="data"), _ if part == "body":
            pass  # See _read_validation().
        case ast.Assign(targets=[ast.Name(id=alias)]), _ if part == "query":
            usage.opaque.add("query")
            for node in parents:
                is_alias = isinstance(node, ast.Name) and node.id == alias
                if is_alias and not isinstance(parents[node], ast.Assign):
                    _read_part(usage, node, part, parents)
        case _:
            usage.opaque.add("query" if part == "query" else "body")


def _read_handover(
    usage: Usage, call: ast.Call, function: Any, requests: set[str], depth: int
) -> None:
    """A call that is given the whole request."""
    given: list[tuple[Slot, ast.expr]] = [*enumerate(call.args)]
    given += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
    slots = frozenset(slot for slot, value in given if ast.unparse(value) in requests)
    if not slots:
        return
    name = ast.unparse(call.func)
    if not depth and name.startswith(("self.", "super()")):
        usage.handed |= {(name.rpartition(".")[2], slot) for slot in slots}
    elif inspect.isfunction(helper := _resolved(name, function)):
        usage.absorb(_read(inspect.unwrap(helper), slots, depth + 1))
    else:
        usage.opaque |= {"query", "body"}


def _resolved(name: str, function: Any) -> Any:
    """What a dotted name means inside the function, if that is settled before it runs."""
    first, *others = name.split(".")
    found = inspect.getclosurevars(function).nonlocals.get(first, function.__globals__.get(first))
    for other in others:
        found = getattr(found, other, None)
    return found


def _read_validation(usage: Usage, call: ast.Call, function: Any, requests: set[str]) -> None:
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    maker, many = ast.unparse(call.func), keywords.get("many") == "True"
    is_whole_body = keywords.get("data") in {f"{name}.data" for name in requests}
    if maker in _OWN_MAKERS and "data" in keywords and "request.data[" not in keywords["data"]:
        usage.validators.add((VIEWS_OWN, many))
    elif is_whole_body and re.fullmatch(r"self\.\w+", maker):
        usage.validators.add((maker.removeprefix("self."), many))
    elif is_whole_body:
        _note_validator(usage, _resolved(maker, function), many)


def _note_validator(usage: Usage, found: Any, many: bool) -> None:
    if isinstance(found, type) and issubclass(found, serializers.BaseSerializer):
        usage.validators.add((found, many))
    else:
        usage.opaque.add("body")
