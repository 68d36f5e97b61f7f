"""Fits the pages to django-unfold, whose templates work only with its own ModelAdmin."""

from typing import Any

from django.apps import apps
from django.template.response import TemplateResponse
from django.utils.module_loading import import_string

from mcp_tools.admin.base import BaseAdmin

STYLESHEET = "mcp_tools/unfold.css"


class _Unfolded(BaseAdmin):
    class Media:
        css = {"all": ["mcp_tools/admin.css", STYLESHEET]}

    def render(self, *args: Any, **context: Any) -> TemplateResponse:
        return super().render(*args, theme_stylesheet=STYLESHEET, **context)


def themed(model_admin: type[BaseAdmin]) -> type[BaseAdmin]:
    """The class to register: the same one, unless the project has a theme that needs more."""
    if not apps.is_installed("unfold"):
        return model_admin
    bases = (model_admin, _Unfolded, import_string("unfold.admin.ModelAdmin"))
    return type(model_admin.__name__, bases, {"__module__": model_admin.__module__})
