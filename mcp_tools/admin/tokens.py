"""Issuing, editing and revoking tokens, and the list of connected apps."""

import re
from datetime import datetime, timedelta
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import ChangeList
from django.contrib.admin.widgets import AutocompleteSelect, ForeignKeyRawIdWidget
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils import timezone
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from mcp_tools.admin.base import (
    CredentialAdmin,
    EditForm,
    ReadOnlyAdmin,
    badge,
    fits,
    queued,
    shown_time,
    time_column,
)
from mcp_tools.admin.overview import connections
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.calls import catalog
from mcp_tools.conf import TOKEN_PREFIX
from mcp_tools.connected_apps import App, listing
from mcp_tools.connected_apps.tokens import (
    AlreadyIssued,
    FormKeyField,
    allows_a_tool,
    issue_once,
    warning_for,
)
from mcp_tools.database.rows import primary
from mcp_tools.models import AccessToken
from mcp_tools.models.tokens import MAX_DAYS

EDITABLE = ["name", "expires_at", "read_only", "tools"]


class TokenForm(EditForm):
    tools = forms.MultipleChoiceField(
        label=_("Only these tools"),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text=_("Choose none to allow everything that the user may use."),
    )
    form_key = FormKeyField()

    def __init__(self, *args: Any, instance: Any = None, **kwargs: Any) -> None:
        kwargs["initial"] = {"expires_at": instance.expiry} if instance else kwargs.get("initial")
        super().__init__(*args, instance=instance, **kwargs)
        if "expires_at" in self.fields:
            self.fields["expires_at"].help_text = _(
                "Leave it empty for a token that never expires."
            )
        if isinstance(field := self.fields.get("tools"), forms.MultipleChoiceField):
            # A tool that left the code stays on offer: dropping the last would lift the limit.
            own = (name for name, (_, tool) in declared_tools().items() if not tool.delegates)
            names = {*own, *self.instance.tools, *self.initial.get("tools", ())}
            ticked = set(self["tools"].value() or ())  # First, since there may be a thousand.
            ordered = sorted(names, key=lambda name: (name not in ticked, name))
            field.choices = [(name, name) for name in ordered]

    def clean_expires_at(self) -> datetime | None:
        moment: datetime | None = self.cleaned_data["expires_at"]
        if moment and "expires_at" in self.changed_data:
            if moment <= timezone.now():
                raise forms.ValidationError(_("That time has passed. Choose a later one."))
            if moment > timezone.now() + timedelta(MAX_DAYS):
                raise forms.ValidationError(
                    _("That is over 100 years away. For no expiry, leave it empty.")
                )
        return moment

    def clean(self) -> None:
        super().clean()
        if "expires_at" not in self.changed_data:  # It may be in the hour that clocks repeat.
            self.errors.pop("expires_at", None)


FACTS = ["preview", "state_and_warning", "created", "last_used"]


class UserSelect(AutocompleteSelect):
    def optgroups(self, name: str, value: Any, attrs: Any = None) -> Any:
        """Django's looks up whatever was sent, even if the form has refused it."""
        return super().optgroups(name, [pk for pk in value if fits(self.field, pk)], attrs)


class RevokedFilter(admin.SimpleListFilter):
    title, parameter_name = _("revoked"), "revoked"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("yes", _("Yes")), ("no", _("No"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.value():
            return queryset
        return queryset.filter(revoked_at__isnull=self.value() == "no")


class TokenChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        snapshot = catalog.current()
        for token in self.result_list:
            token.catalog = snapshot


class AccessTokenAdmin(CredentialAdmin):
    form = TokenForm
    list_display = ["token", "owner", "state", "limits", "last_used", "expires"]
    list_filter = ["read_only", RevokedFilter]
    list_select_related = ["user"]
    ordering = ["-created_at"]
    actions = ["revoke"]
    last_use_column = "last_used"

    created = time_column("created_at", _("created"))
    last_used = time_column("last_used_at", _("last used"))

    def calls_filter(self, row: AccessToken) -> dict[str, Any]:
        return {"token": row.pk}

    def get_urls(self) -> list[URLPattern]:
        revoke = self.route("<path:object_id>/revoke/", self.revoke_view, "revoke")
        return [revoke, *super().get_urls()]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # Whoever can widen a token's limits can as good as issue one.
        own = obj is None or request.user.is_superuser or obj.user_id == request.user.pk
        return bool(own) and super().has_change_permission(request, obj)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return TokenChangeList

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        return ["name", "preview", f"user__{get_user_model().USERNAME_FIELD}"]

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        """A whole token, or its start as the list shows it, is found by that start."""
        search_term = re.sub(rf"\b({TOKEN_PREFIX}[\w-]{{6}})(?:[\w-]{{37}}|…)", r"\1", search_term)
        return super().get_search_results(request, queryset, search_term)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        if obj is None:
            fields = [*EDITABLE, "form_key"]
            return ["user", *fields] if request.user.is_superuser else fields
        if self.has_change_permission(request, obj):
            return ["user", *EDITABLE, *FACTS, "shown"]
        return ["user", "name", "expires", "read_only", "tools", *FACTS]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["user", "expires", *FACTS] if obj else []

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        # Never a plain select, which would load every user.
        users = get_user_model()
        site = self.admin_site
        if site.is_registered(users) and site.get_model_admin(users).get_search_fields(request):
            kwargs["widget"] = UserSelect(db_field, site)
        else:
            kwargs["widget"] = ForeignKeyRawIdWidget(db_field.remote_field, site)
        return super().formfield_for_foreignkey(
            db_field, request, initial=request.user.pk, **kwargs
        )

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        """What a link may fill in. Django would hand raw text to fields that cannot show it."""
        sent = request.GET
        tools = sorted(declared_tools().keys() & sent.get("tools", "").split(","))
        return {
            "tools": tools,
            **{key: sent[key] for key in sent.keys() & {"user", "name", "read_only"}},
        }

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if context["original"] is None:  # Each would lead to the page that shows the new token.
            context.update(show_save_and_add_another=False, show_save_and_continue=False)
        return super().render_change_form(request, context, *args, **kwargs)

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().changeform_view(request, *args, **kwargs)
        except AlreadyIssued as earlier:
            message = _(
                "This token was issued already, and cannot be shown again. If you did not copy "
                "it, revoke it and issue another."
            )
            self.message_user(request, message, messages.WARNING)
            can_see = self.has_view_permission(request)
            page = self.url("accesstoken_change", earlier.token.pk) if can_see else request.path
            return HttpResponseRedirect(page)

    @queued
    def revoke_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        if (token := self.get_object(request, unquote(object_id))) is None:
            raise Http404
        back = self.url("accesstoken_change", token.pk)
        if request.method == "POST" and not token.revoked_at:
            self.revoke(request, self.get_queryset(request).filter(pk=token.pk))
        if request.method == "POST" or token.revoked_at:
            return HttpResponseRedirect(back)
        trail = [(_("Tokens"), self.url("accesstoken_changelist")), (str(token), back)]
        context = {"title": _("Revoke this token?"), "token": token, "back": back}
        return self.render(request, "accesstoken/revoke.html", *trail, **context)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if change:  # Only what was edited: a revocation or a limit set meanwhile must stand.
            obj.save(update_fields=form.changed_data)
            obj.refresh_from_db()
        else:
            if not request.user.is_superuser:
                obj.user = request.user
            obj.secret = issue_once(obj, form.cleaned_data.get("form_key", ""))
        if not obj.revoked_at and (warning := warning_for(obj)):
            self.message_user(request, warning, messages.WARNING)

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
            may_list=self.has_view_permission(request),
        )

    @admin.display(description=_("token"), ordering="name")
    def token(self, token: AccessToken) -> str:
        return format_html('{} <code class="mcp-start">{}…</code>', token.name, token.preview)

    @admin.display(description=_("user"), ordering="user")
    def owner(self, token: AccessToken) -> str:
        return str(token.user.get_username())

    @admin.display(description=_("expires"), ordering="expires_at")
    def expires(self, token: AccessToken) -> str:
        return shown_time(token.expiry) if token.expiry else str(_("Never"))

    @admin.display(description=_("state"))
    def state(self, token: Any) -> str:
        return _state(token, token.catalog)

    @admin.display(description=_("state"))
    def state_and_warning(self, token: AccessToken) -> str:
        warning = "" if token.revoked_at or token.is_expired else warning_for(token)
        return format_html("{} {}", _state(token, catalog.current()), warning)

    @admin.display(description=_("limits"))
    def limits(self, token: AccessToken) -> str:
        parts = []
        if token.read_only:
            parts.append(str(_("Read-only")))
        if count := len(token.tools):
            parts.append(ngettext("%d tool", "%d tools", count) % count)
        return ", ".join(parts) or str(_("None"))

    @admin.action(description=_("Revoke selected tokens"), permissions=["change"])
    def revoke(self, request: HttpRequest, tokens: QuerySet[AccessToken]) -> None:
        live = list(tokens.filter(revoked_at=None))
        for token in live:
            token.revoke()
        self.log_changes(request, live, _("Revoked."))
        message = ngettext("Revoked %d token.", "Revoked %d tokens.", len(live))
        self.message_user(request, message % len(live))


def _state(token: AccessToken, snapshot: catalog.Catalog) -> str:
    if token.revoked_at:
        return badge(_("Revoked"), "mcp-error")
    if token.is_expired:
        return badge(_("Expired"), "mcp-error")
    if not token.user.is_active:
        return badge(_("Inactive user"))
    if not allows_a_tool(token, snapshot):
        return badge(_("No usable tools"), "mcp-denied")
    return badge(_("Active"), "mcp-ok")


USERS_PER_PAGE = 50


class ConnectedAppAdmin(ReadOnlyAdmin):
    """Every user's clients and tokens, under the permissions that tokens have."""

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm("mcp_tools.view_accesstoken") or self._may_withdraw(request)

    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.changelist_view, "changelist")]

    @queued
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if request.method == "POST":
            self._withdraw(request)
            return HttpResponseRedirect(f"?{request.GET.urlencode()}")
        if refusal := self.refuse_query(request):
            return refusal
        search = request.GET.get("q", "").replace("\0", "").strip()
        users = Paginator(listing.users_with_apps(search), USERS_PER_PAGE)
        page = users.get_page(request.GET.get("p"))
        return self.render(
            request,
            "connected_apps.html",
            title=_("Connected apps"),
            apps=listing.apps_of(list(page), search),
            page=page,
            search=search,
            may_withdraw=self._may_withdraw(request),
        )

    def _withdraw(self, request: HttpRequest) -> None:
        if not self._may_withdraw(request):
            raise PermissionDenied
        app = _find(request.POST.get("user", ""), request.POST.get("withdraw", ""))
        if app is None:
            self.message_user(request, _("That app is no longer connected."), messages.WARNING)
            return
        app.withdraw()
        names = {"app": app.name, "user": app.user.get_username()}
        message = _("Withdrew the access of “%(app)s” as %(user)s.") % names
        self.log_changes(request, [app.user], message)
        self.message_user(request, message)

    def _may_withdraw(self, request: HttpRequest) -> bool:
        return bool(request.user.has_perm("mcp_tools.change_accesstoken"))


def _find(user_id: str, key: str) -> App | None:
    users = get_user_model()
    user = primary(users).filter(pk=user_id).first() if fits(users._meta.pk, user_id) else None
    return listing.find(user, key) if user else None
