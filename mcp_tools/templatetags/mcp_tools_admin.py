from typing import Any

from django import template
from django.utils.safestring import mark_safe

register = template.Library()


@register.simple_tag(takes_context=True)
def object_history(context: Any) -> str:
    """A template cannot work out by itself which one it extends."""
    from mcp_tools.admin.object_history import render  # Django loads this with or without an admin.

    return mark_safe(render(context.flatten(), context.request))
