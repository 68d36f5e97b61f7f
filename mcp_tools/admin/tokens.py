from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.widgets import (
    AutocompleteSelect,
    ForeignKeyRawIdWidget,
)
from django.contrib.auth import get_user_model
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from mcp_tools.admin.base import BaseAdmin, badge, connections
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.models import AccessToken


class TokenForm(forms.ModelForm):  # type: ignore[type-arg]
    tools = forms.MultipleChoiceField(
        label=_("Only these tools"),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text=_("Choose none to allow everything that the user may use."),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(field := self.fields.get("tools"), forms.MultipleChoiceField):
            # A tool that left the code stays on offer: dropping the last would lift the limit.
            field.choices = [
                (name, name) for name in sorted({*declared_tools(), *self.instance.tools})
            ]


class RevokedFilter(admin.SimpleListFilter):
    title, parameter_name = _("revoked"), "revoked"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("yes", _("Yes")), ("no", _("No"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return (
            queryset.filter(revoked_at__isnull=self.value() == "no") if self.value() else queryset
        )


class AccessTokenAdmin(BaseAdmin):
    form = TokenForm
    list_display = ["__str__", "user", "preview", "state", "limits", "last_used_at", "expires_at"]
    list_filter = ["read_only", RevokedFilter]
    list_select_related = ["user"]
    ordering = ["-created_at"]
    actions = ["revoke"]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # Whoever can widen a token's limits can as good as issue one.
        own = obj is None or request.user.is_superuser or obj.user_id == request.user.pk
        return bool(own) and super().has_change_permission(request, obj)

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        return ["name", "preview", f"user__{get_user_model().USERNAME_FIELD}"]

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        editable = ["name", "expires_at", "read_only", "tools"]
        if obj:
            return ["user", *editable, "preview", "state", "created_at", "last_used_at"]
        return ["user", *editable] if request.user.is_superuser else editable

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["user", "preview", "state", "created_at", "last_used_at"] if obj else []

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        # Never a plain select, which would load every user.
        users = get_user_model()
        site = self.admin_site
        if site.is_registered(users) and site.get_model_admin(users).get_search_fields(request):
            kwargs["widget"] = AutocompleteSelect(db_field, site)
        else:
            kwargs["widget"] = ForeignKeyRawIdWidget(db_field.remote_field, site)
        return super().formfield_for_foreignkey(
            db_field, request, initial=request.user.pk, **kwargs
        )

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if change:  # Only what was edited: a revocation made meanwhile must stand.
            obj.save(update_fields=form.changed_data)
            return
        if not request.user.is_superuser:
            obj.user = request.user
        obj.secret = obj.generate_secret()
        obj.save()

    def response_add(
        self, request: HttpRequest, obj: Any, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        # Shown directly. After a redirect it would have had to be kept in a cookie or a session.
        return self.render(
            request,
            "accesstoken/issued.html",
            (_("Tokens"), self.url("accesstoken_changelist")),
            title=_("Token issued"),
            token=obj,
            connections=connections(request, obj.secret),
        )

    @admin.display(description=_("state"))
    def state(self, token: AccessToken) -> str:
        if token.revoked_at or token.is_expired:
            return badge(_("Revoked") if token.revoked_at else _("Expired"), "mcp-error")
        return badge(_("Active"), "mcp-ok") if token.user.is_active else badge(_("Inactive user"))

    @admin.display(description=_("limits"))
    def limits(self, token: AccessToken) -> str:
        count = len(token.tools)
        tools = ngettext("%d tool", "%d tools", count) % count if count else ""
        parts = filter(None, (str(_("Read-only")) if token.read_only else "", tools))
        return ", ".join(parts) or self.get_empty_value_display()

    @admin.action(description=_("Revoke selected tokens"), permissions=["change"])
    def revoke(self, request: HttpRequest, tokens: QuerySet[AccessToken]) -> None:
        live = list(tokens.filter(revoked_at=None))
        for token in live:
            token.revoke()
        self.log_changes(request, live, _("Revoked."))
        message = ngettext("Revoked %d token.", "Revoked %d tokens.", len(live))
        self.message_user(request, message % len(live))
