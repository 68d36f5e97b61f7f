"""permission=: codenames, callables on the context and DRF permission classes, in any mix."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from asgiref.sync import iscoroutinefunction

from mcp_tools.declarations.context import Context
from mcp_tools.stock import module_of
from mcp_tools.threads.coroutines import wait_for

Rule = str | Callable[[Context], Any] | Any  # The last is for DRF's classes and their operators.
Rules = Rule | Sequence[Rule] | None

_DRF = "rest_framework.permissions"


class Permission:
    """Every rule must allow the caller."""

    def __init__(self, rules: Rules, *, read_only: bool = True) -> None:
        """Raises ValueError for a rule that cannot work."""
        self.rules: list[Rule] = []
        if isinstance(rules, list | tuple | set | frozenset):
            self.rules.extend(rules)
        elif rules is not None:
            self.rules.append(rules)
        self._method = "GET" if read_only else "POST"
        for rule in self.rules:
            if isinstance(rule, str) and "." not in rule:
                raise ValueError(f"permission {rule!r} needs its app's label: 'shop.{rule}'.")
            if _checks_only_objects(rule):
                raise ValueError(f"{_describe(rule)} checks only objects. Do that in the tool.")
            if not (isinstance(rule, str) or callable(rule) or _is_drf(rule)):
                raise ValueError(
                    f"permission {rule!r} is not a codename, a callable or a DRF permission class."
                )

    def __bool__(self) -> bool:
        return bool(self.rules)

    def allows(self, context: Context) -> bool:
        return all(self._allows(rule, context) for rule in self.rules)

    def some_allow(self, context: Context, *, with_own_request: bool) -> bool:
        """Ask either the rules that make a site pass of their own, or the others."""
        rules = self._own_request_rules if with_own_request else self._plain_rules
        return all(self._allows(rule, context) for rule in rules)

    @cached_property
    def has_plain_rules(self) -> bool:
        return bool(self._plain_rules)

    @cached_property
    def _plain_rules(self) -> list[Rule]:
        return [rule for rule in self.rules if not getattr(rule, "has_own_request", False)]

    @cached_property
    def _own_request_rules(self) -> list[Rule]:
        return [rule for rule in self.rules if getattr(rule, "has_own_request", False)]

    def describe(self) -> list[str]:
        return [_describe(rule) for rule in self.rules]

    def _allows(self, rule: Any, context: Context) -> bool:
        if isinstance(rule, str):
            return bool(context.user.has_perm(rule))
        if _is_drf(rule):
            instance = rule() if callable(rule) else rule
            request = drf_request(context, self._method)
            view = SimpleNamespace(request=request, args=(), kwargs={}, action=None)
            return bool(instance.has_permission(request, view))
        verdict = wait_for(rule(context)) if iscoroutinefunction(rule) else rule(context)
        # Either would count as true. The second is what a view decorator makes of the context.
        if inspect.isawaitable(verdict) or inspect.isroutine(verdict):
            raise TypeError(f"{_describe(rule)} must return True or False, not {verdict!r}.")
        return bool(verdict)


def drf_request(context: Context, method: str) -> Any:
    """The caller as DRF would see them, were they to use this HTTP method."""
    from rest_framework.request import Request  # Reads DRF's settings, so not at import time.

    http: Any = copy.copy(context.request)
    http.method = method
    http._force_auth_user, http._force_auth_token = context.user, context.auth
    return Request(http)


def _is_drf(rule: Any) -> bool:
    # The second kind is what `IsAdminUser | IsOwner` evaluates to.
    return hasattr(rule, "has_permission") or hasattr(rule, "operator_class")


def _checks_only_objects(rule: Any) -> bool:
    def is_own(method: str) -> bool:
        return hasattr(rule, method) and module_of(getattr(rule, method)) != _DRF

    return is_own("has_object_permission") and not is_own("has_permission")


def _describe(rule: Any) -> str:
    if hasattr(rule, "op2_class"):
        operator = rule.operator_class.__name__.lower()
        return f"({_describe(rule.op1_class)} {operator} {_describe(rule.op2_class)})"
    if hasattr(rule, "op1_class"):
        return f"not {_describe(rule.op1_class)}"
    if isinstance(rule, str):
        return rule
    if hasattr(rule, "description"):
        return str(rule.description)
    return f"{rule.__module__}.{rule.__qualname__}" if hasattr(rule, "__qualname__") else str(rule)
