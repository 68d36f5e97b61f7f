"""The toolkit's admin classes, mended so that clients and users can be deleted and streams end.

The toolkit imports this, through TOOLKIT_SETTINGS, once it has defined its own classes.
"""

from typing import Any

from django.contrib.admin import ModelAdmin, action
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _
from oauth2_provider import admin as toolkit

from mcp_tools.calls.callers import client_key
from mcp_tools.models.tokens import withdrawn
from mcp_tools.oauth import grants

__all__ = ["AccessTokenAdmin", "ApplicationAdmin", "RefreshTokenAdmin"]


class _DeletedWithOwner(ModelAdmin):  # type: ignore[type-arg]
    """The toolkit forbids deleting a token, which would leave half of a pair behind. Deleting its
    client or its user takes both halves, so there the ordinary permission decides.
    """

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        page = request.resolver_match.url_name if request.resolver_match else None
        if not page or page.startswith(f"{self.opts.app_label}_{self.opts.model_name}_"):
            return False
        return ModelAdmin.has_delete_permission(self, request, obj)


class _EndsStreams(ModelAdmin):  # type: ignore[type-arg]
    @action(description=_("Revoke selected %(verbose_name_plural)s"))
    def revoke_tokens(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        holders = set(queryset.values_list("user", "application"))
        super().revoke_tokens(request, queryset)  # type: ignore[misc]
        for user_id, application_id in holders:
            grants.recheck_streams(user_id, application_id)


class AccessTokenAdmin(_DeletedWithOwner, _EndsStreams, toolkit.AccessTokenAdmin):  # type: ignore[misc]
    pass


class RefreshTokenAdmin(_DeletedWithOwner, _EndsStreams, toolkit.RefreshTokenAdmin):  # type: ignore[misc]
    pass


class ApplicationAdmin(toolkit.ApplicationAdmin):  # type: ignore[misc]
    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        key = client_key(obj.pk)
        super().delete_model(request, obj)
        withdrawn.send(self.model, key=key, user_id=None)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        for application in queryset:
            self.delete_model(request, application)
