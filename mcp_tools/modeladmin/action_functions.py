"""Which actions an admin has, and what can be told of one without running it."""

import dis
from typing import Any

from django.contrib.admin import ModelAdmin

from mcp_tools.modeladmin.describing import stand_in, without_queries


def actions_of(admin: Any) -> dict[str, tuple[Any, Any]]:
    """Each action's function and description, by name, whoever may use it."""
    if admin.actions is None:
        return {}
    declared = [*(name for name, _ in admin.admin_site.actions), *admin.actions]
    actions = [admin.get_action(each) for each in declared]
    if type(admin).get_actions is not ModelAdmin.get_actions:  # It may add some.
        actions += (without_queries(lambda: admin.get_actions(stand_in())) or {}).values()
    found = {}
    for action in filter(None, actions):
        is_tuple = isinstance(action, tuple | list)  # Until Django 6.1.
        function, name, label = (
            action if is_tuple else (action.func, action.name, action.plural_description)
        )
        found[name] = (function, label)
    return found


def returns_nothing(function: Any) -> bool:
    """Whether its bytecode plainly returns None on every path, so that it shows no page."""
    if not hasattr(function, "__code__"):
        return False
    previous = None
    for each in dis.get_instructions(function.__code__):
        constant = each if each.opname == "RETURN_CONST" else previous
        if each.opname.startswith("RETURN_"):
            is_none = constant and constant.opname.endswith("_CONST") and constant.argval is None
            if not is_none or (each.opname == "RETURN_VALUE" and each.is_jump_target):
                return False
        previous = each
    return True
