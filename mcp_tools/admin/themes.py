"""Fits the pages to django-unfold and django-jazzmin, which replace the admin's styles."""

from typing import Any

from django.apps import apps
from django.template.response import TemplateResponse
from django.utils.module_loading import import_string

from mcp_tools.admin.base import BaseAdmin

# Each theme's app, with the classes that its templates need a ModelAdmin to have.
THEMES = {"unfold": ["unfold.admin.ModelAdmin"], "jazzmin": []}


def themed(model_admin: type[BaseAdmin]) -> type[BaseAdmin]:
    """The class to register: the same one, unless the project has a theme that needs more."""
    theme = next(filter(apps.is_installed, THEMES), None)
    if theme is None:
        return model_admin
    stylesheets = ["mcp_tools/themes.css", f"mcp_tools/{theme}.css"]

    class Themed(BaseAdmin):
        class Media:
            css = {"all": ["mcp_tools/admin.css", *stylesheets]}

        def render(self, *args: Any, **context: Any) -> TemplateResponse:
            return super().render(*args, mcp_theme=theme, theme_stylesheets=stylesheets, **context)

    bases: tuple[type, ...] = (model_admin, Themed, *map(import_string, THEMES[theme]))
    return type(model_admin.__name__, bases, {"__module__": model_admin.__module__})
