"""What a view's own code prepares before its permissions are checked, going by its source."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from rest_framework.views import APIView

from mcp_tools.drf.sources import calls_super, parsed

# In these, the permissions have been checked by the time that super() returns.
_AROUND = ("dispatch", "initial", "check_permissions")
_BEFORE = ("setup", "perform_authentication")


@cache
def prepared_by(view: type) -> frozenset[str] | None:
    """The attributes that it sets on itself or the request, or None if it may do anything else."""
    attributes: set[str] = set()
    for name, function in _hooks_of(view):
        if (own := _prepared_in(name, function)) is None:
            return None
        attributes |= own
    return frozenset(attributes)


@cache
def may_set_permissions_aside(view: type) -> bool:
    """Whether it may choose other permission classes as it runs, or not check them at all."""
    for name, function in _hooks_of(view):
        if (tree := parsed(function)) is None:
            continue
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(attr="permission_classes", ctx=ast.Store()):
                    return True
        if name == "check_permissions" and not _always_calls_super(tree, name):
            return True
    return False


def _hooks_of(view: type) -> Iterator[tuple[str, Any]]:
    for base in set(view.__mro__) - set(APIView.__mro__):
        for name in vars(base).keys() & {*_AROUND, *_BEFORE}:
            yield name, vars(base)[name]


def _always_calls_super(tree: ast.Module, name: str) -> bool:
    for statement in getattr(tree.body[0], "body", ()):
        if calls_super(getattr(statement, "value", None), name):
            return True
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            break
    return False


def _prepared_in(name: str, function: Any) -> set[str] | None:
    tree = None if hasattr(function, "__wrapped__") else parsed(function)
    if tree is None or not isinstance(definition := tree.body[0], ast.FunctionDef):
        return None
    parameters, statements = list(inspect.signature(function).parameters), list(definition.body)
    attributes: set[str] = set()
    while statements:
        match statements.pop(0):
            case statement if calls_super(getattr(statement, "value", None), name):
                if name in _AROUND:
                    return attributes
            case ast.Try(body) if name == "dispatch":  # By then, a refusal is already a response.
                statements = list(body)
            case ast.Expr(ast.Constant() | ast.Call(ast.Attribute(attr="debug" | "info"))):
                pass  # A docstring, or a line for the log.
            case ast.Assign([ast.Name(local)], value) if _only_looks(value, parameters):
                parameters.append(local)
            case ast.Assign([ast.Attribute(ast.Name(owner), attribute)], value) if (
                owner in parameters[:2] and _only_looks(value, parameters)
            ):
                attributes.add(attribute)
            case _:
                return None
    return attributes if name in _BEFORE else None


def _only_looks(value: ast.expr, parameters: list[str]) -> bool:
    """Any other call that is told about the request could, say, make its tenant the current one."""
    for call in (node for node in ast.walk(value) if isinstance(node, ast.Call)):
        is_lookup = ast.unparse(call.func).rpartition(".")[2] in ("get", "get_object_or_404")
        words = re.findall(r"\w+", ast.unparse(call).replace("self.__class__", ""))
        if not is_lookup and set(parameters).intersection(words):
            return False
    return True
