"""What an action's code takes from its request, as far as reading the source can tell.

DRF has no declaration for `request.query_params.get("text")`, nor for which serializer a custom
action validates with, and a wrong guess would make the tool impossible to call.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from rest_framework import generics, mixins, serializers

VIEWS_OWN: Any = object()  # Stands for whatever get_serializer() gives.

_PARTS = {"query_params": "query", "GET": "query", "data": "body", "POST": "body", "FILES": "files"}
_OWN_MAKERS = {"self.get_serializer", "self.serializer_class", "self.get_serializer_class()"}


@dataclass
class Usage:
    # By part of the request: each key that is read, and whether as a list.
    keys: dict[str, dict[str, bool]] = field(
        default_factory=lambda: {"query": {}, "body": {}, "files": {}}
    )
    opaque: set[str] = field(default_factory=set)  # The parts that are also used in other ways.
    validators: set[tuple[Any, bool]] = field(default_factory=set)  # Each with its `many`.
    calls: set[str] = field(default_factory=set)  # The view's attributes that are reached.


def usage_of(viewset: type, action: str, helpers: list[Any]) -> Usage:
    """Follows the action through the view's own methods. `helpers` are filters and permissions."""
    usage = Usage()
    _follow(usage, viewset, action)
    for helper in helpers:
        for name in ("filter_queryset", "has_permission"):
            function = getattr(helper, name, None)
            is_library = getattr(function, "__module__", "").startswith(("rest_fr", "django_filt"))
            if function and not is_library:
                usage.keys["query"] |= _read(function).keys["query"]
    return usage


def _follow(usage: Usage, viewset: type, name: str) -> None:
    if name in usage.calls:
        return
    usage.calls.add(name)
    for base in viewset.__mro__:
        function = vars(base).get(name)
        if not inspect.isfunction(function := getattr(function, "fget", function)):
            continue
        is_drf = function.__module__.startswith("rest_framework.")
        if is_drf and function.__module__ not in (mixins.__name__, generics.__name__):
            return
        own = _read(inspect.unwrap(function))
        if function.__module__ != generics.__name__:  # Which only passes the request along.
            for part, keys in own.keys.items():
                usage.keys[part] |= keys
            usage.opaque |= own.opaque
            usage.validators |= own.validators
        for other in own.calls - {"super"}:
            _follow(usage, viewset, other)
        if "super" not in own.calls:
            return


@cache
def _read(function: Any) -> Usage:
    usage = Usage()
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return Usage(opaque={"query", "body"})
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node in _attributes_and_names(tree):
        text, parent = ast.unparse(node), parents[node]
        if text == "super":
            usage.calls.add("super")
        elif text in ("request", "self.request"):
            usage.calls.add("request")
            _read_request(usage, parent, parents)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()"):
            usage.calls.add(node.attr)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        _read_validation(usage, call, function)
    return usage


def _attributes_and_names(tree: ast.AST) -> Iterator[ast.expr]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Name))


def _read_request(usage: Usage, use: ast.AST, parents: dict[ast.AST, ast.AST]) -> None:
    if isinstance(use, ast.Call) and not ast.unparse(use.func).startswith(("self.", "super()")):
        usage.opaque |= {"query", "body"}  # The whole request is handed to something else.
    if not (isinstance(use, ast.Attribute) and (part := _PARTS.get(use.attr))):
        return
    match parents[use], parents[parents[use]]:
        case ast.Subscript(slice=ast.Constant(str(key))), _:
            usage.keys[part][key] = False
        case ast.Compare(left=ast.Constant(str(key))), _:
            usage.keys[part].setdefault(key, False)
        case ast.Attribute(attr="get" | "getlist" as how), ast.Call(
            args=[ast.Constant(str(key)), *_]
        ):
            usage.keys[part][key] = how == "getlist"
        case ast.keyword(arg="data"), _ if part == "body":
            pass  # See _read_validation().
        case _:
            usage.opaque.add("query" if part == "query" else "body")


def _read_validation(usage: Usage, call: ast.Call, function: Any) -> None:
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    maker, many = ast.unparse(call.func), keywords.get("many") == "True"
    is_whole_body = keywords.get("data") in ("request.data", "self.request.data")
    if maker in _OWN_MAKERS and "data" in keywords and "request.data[" not in keywords["data"]:
        usage.validators.add((VIEWS_OWN, many))
    elif is_whole_body:
        first, *others = maker.split(".")
        found = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}.get(first)
        for name in others:
            found = getattr(found, name, None)
        if isinstance(found, type) and issubclass(found, serializers.BaseSerializer):
            usage.validators.add((found, many))
        else:
            usage.opaque.add("body")
