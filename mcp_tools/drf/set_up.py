"""What a view's own code prepares before its permissions are checked, going by its source."""

import ast
import inspect
import re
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
    for base in set(view.__mro__) - set(APIView.__mro__):
        for name in vars(base).keys() & {*_AROUND, *_BEFORE}:
            if (own := _prepared_in(name, vars(base)[name])) is None:
                return None
            attributes |= own
    return frozenset(attributes)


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
