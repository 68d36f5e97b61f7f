import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

import django
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, reverse
from django.utils import dateformat, timezone
from django.utils.html import format_html
from django.utils.translation import gettext as _

from mcp_tools.declarations.registry import Registry
from mcp_tools.http.clients import HTTP_CLIENTS, PLACEHOLDER, client_settings, stdio_config_command
from mcp_tools.http.routes import endpoint_path, routed
from mcp_tools.models.search import contains, search_terms
from mcp_tools.models.sqlite import writing

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin


class BaseAdmin(ModelAdmin):
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["mcp_tools/admin.css"]}

    def render(
        self, request: HttpRequest, template: str, *parents: tuple[Any, str], **context: Any
    ) -> TemplateResponse:
        """A page of our own. `parents` are the labels and URLs between the app and it."""
        request.current_app = site = self.admin_site.name
        home = reverse("admin:index", current_app=site)
        app = reverse("admin:app_list", args=["mcp_tools"], current_app=site)
        context = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "trail": [(_("Home"), home), (self.opts.app_config.verbose_name, app), *parents],
            "breadcrumbs_are_a_list": django.VERSION >= (6, 1),
            **context,
        }
        return TemplateResponse(request, f"admin/mcp_tools/{template}", context)

    def url(self, name: str, *args: Any) -> str:
        """One of the app's pages on this site, or "" if its model is not registered here."""
        try:
            return reverse(f"admin:mcp_tools_{name}", args=args, current_app=self.admin_site.name)
        except NoReverseMatch:
            return ""

    def log_changes(self, request: Any, rows: list[Any], message: Any) -> None:
        from django.contrib.admin.models import CHANGE, LogEntry  # Only if the admin is installed.

        with writing(LogEntry):
            LogEntry.objects.log_actions(request.user.pk, rows, CHANGE, str(message))

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        """Each word or quoted phrase must be in one of the search fields, in any case."""
        fields = self.get_search_fields(request)
        for term in search_terms(search_term):
            queryset = queryset.filter(Q(*(contains(f, term) for f in fields), _connector=Q.OR))
        return queryset, False

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        since_6_1 = () if action_location is None else (action_location,)
        actions = super().get_actions(request, *since_6_1)
        return {name: action for name, action in actions.items() if name != "delete_selected"}


class ReadOnlyAdmin(BaseAdmin):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


def pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)


def code_block(text: str) -> str:
    return format_html('<pre class="mcp-code" tabindex="0">{}</pre>', text)


def badge(text: Any, kind: str = "") -> str:
    return format_html('<span class="mcp-badge {}">{}</span>', kind, text)


def shown_time(moment: datetime) -> str:
    """With seconds and zone, so that it can be matched with a log. It may wrap after the date."""
    local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
    return format_html(
        '<time datetime="{}"><span class="nowrap">{}</span> <span class="nowrap">{}</span></time>',
        local.isoformat(timespec="seconds"),
        dateformat.format(local, "Y-m-d"),
        dateformat.format(local, "H:i:s T"),
    )


def time_column(field: str, label: Any) -> Any:
    """A ModelAdmin's method that shows a DateTimeField, for list_display or readonly_fields."""

    @admin.display(description=label, ordering=field)
    def column(model_admin: ModelAdmin, row: Any) -> str:
        moment = getattr(row, field)
        return shown_time(moment) if moment else model_admin.get_empty_value_display()

    return column


def connections(request: HttpRequest, token: str = PLACEHOLDER) -> list[dict[str, Any]]:
    """Each endpoint's URL, with the settings for each client."""

    def describe(registry: Registry) -> dict[str, Any]:
        url = request.build_absolute_uri(endpoint_path(registry))
        clients = [
            {"client": client, "text": client_settings(key, registry, url, token)}
            for key, client in HTTP_CLIENTS.items()
        ]
        # Settings for stdio hold paths, and this server's are of no use on the reader's computer.
        desktop = stdio_config_command(registry, request.user.get_username())
        return {"name": registry.name, "url": url, "clients": clients, "desktop": desktop}

    return [describe(registry) for registry in routed()]
