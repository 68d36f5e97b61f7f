"""What this app's admin pages share: base classes, formatting, and taking turns to write.

The admin reads and then writes in one transaction, which SQLite fails at once beside another
writer. Any write of its own also gives up after a few seconds behind a slow tool.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import django
from django import forms
from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import NotRelationField, get_model_from_relation
from django.contrib.admin.views.main import ChangeList
from django.core import signing
from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.db.models import CharField, IntegerField, Q, QuerySet
from django.db.models.constants import LOOKUP_SEP
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, URLPattern, path, reverse
from django.utils import dateformat, timezone
from django.utils.functional import cached_property
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.module_loading import import_string
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy as _

from mcp_tools import tenants
from mcp_tools.changes.visibility import Viewer
from mcp_tools.database import Locked, writing
from mcp_tools.database.search import MAX_TERMS, contains, search_terms


def pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)


def code_block(text: str) -> str:
    return format_html('<pre class="mcp-code" tabindex="0">{}</pre>', text)


def badge(text: Any, kind: str = "") -> str:
    return format_html('<span class="mcp-badge {}">{}</span>', kind, text)


def tool_name(label: str) -> str:
    """So that a long one wraps between its words."""
    words = re.split(r"(?<=[_:])", label)
    return format_html_join(mark_safe("<wbr>"), "{}", ([word] for word in words))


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
    def column(model_admin: Any, row: Any) -> Any:
        moment = getattr(row, field)
        return shown_time(moment) if moment else model_admin.get_empty_value_display()

    return column


if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

NO_DETAILS = _(
    "Arguments and error text are for the call's own user, and for staff with the permission "
    "mcp_tools.view_call_details."
)
_FILTERED = {
    *("id", "call_id", "registry", "tool", "outcome", "status", "started_at", "created_at"),
    *("user", "username", "token", "token_name", "client", "approver", "revision", "reference"),
}


class EditForm(forms.ModelForm):  # type: ignore[type-arg]
    """Its changes are differences from what the page showed, not from what is stored by now.

    List `shown` among the admin's fields, and save only `changed_data`.
    """

    shown = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stored = {name: self.initial[name] for name in self.fields if name in self.initial}
        self._shown = {**self._stored, **self._unsign(self.data.get("shown", ""))}
        self.initial.update(self._shown, shown=self._sign())
        for field in self.fields.values():
            # Or Back would restore old inputs beside a fresh `shown`, to pass for edits.
            field.widget.attrs["autocomplete"] = "off"

    @cached_property
    def changed_data(self) -> list[str]:
        columns = {field.name for field in self.instance._meta.concrete_fields}
        edited = (name for name in super().changed_data if name in columns)
        return [name for name in edited if _plain(self[name].data) != _plain(self[name].initial)]

    def clean(self) -> None:
        super().clean()
        for name in set(self.changed_data).intersection(self._stored, self.cleaned_data):
            stored = self._stored[name]
            if _plain(stored) not in map(_plain, (self._shown[name], self.cleaned_data[name])):
                message = _(
                    "Someone else has changed this since you opened the page. Open it afresh to "
                    "see their change, or save again to replace it."
                )
                self.add_error(name, message)
                self._shown[name] = stored
                self.data = self.data.copy()  # type: ignore[attr-defined]
                self.data["shown"] = self._sign()

    def _sign(self) -> str:
        return signing.dumps(json.dumps(self._shown, default=str), salt=self._salt)

    def _unsign(self, text: str) -> dict[str, Any]:
        """Nothing for a post that did not come from the page."""
        try:
            values = json.loads(signing.loads(text, salt=self._salt))
        except signing.BadSignature:
            return {}
        field = self.instance._meta.get_field
        return {name: field(name).to_python(values[name]) for name in values.keys() & self._stored}

    @property
    def _salt(self) -> str:
        return f"{self.instance._meta.label}.{self.instance.pk}"


def _plain(value: Any) -> Any:
    """A browser changes the line breaks in what it sends back, and a form strips it."""
    return value.strip().splitlines() if isinstance(value, str) else value


def fits(field: Any, text: Any) -> bool:
    """Whether a database can compare the field with this, which came from a request."""
    while field.is_relation:
        field = field.target_field
    try:
        value = field.to_python(text)
        if isinstance(field, IntegerField):
            field.run_validators(value)  # These have the database's range.
        elif isinstance(value, datetime):
            value.astimezone(UTC)
    except (ValidationError, ValueError, OverflowError):
        return False
    return "\0" not in str(text)


class BaseAdmin(ModelAdmin):
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["mcp_tools/admin.css"]}
        js = ["mcp_tools/once.js"]

    @property
    def urls(self) -> list[URLPattern]:
        patterns = self.get_urls()
        for pattern in filter(attrgetter("callback"), patterns):
            pattern.callback = tenants.guarded(pattern.callback)
        return patterns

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
        return admin_url(self.admin_site, f"mcp_tools_{name}", *args)

    def calls_url(self, request: HttpRequest, **filters: Any) -> str:
        """Some of the audit log, or "" if this person cannot open it here."""
        page = self.url("toolcall_changelist")
        may_open = page and request.user.has_perm("mcp_tools.view_toolcall")
        return f"{page}?{urlencode(filters)}" if may_open else ""

    def route(self, pattern: str, view: Any, name: str) -> URLPattern:
        """For get_urls(). The URL's name is `name`, after the app's and the model's."""
        name = f"mcp_tools_{self.opts.model_name}_{name}"
        route: URLPattern = path(pattern, self.admin_site.admin_view(view), name=name)
        return route

    def log_changes(self, request: Any, rows: list[Any], message: Any) -> None:
        from django.contrib.admin.models import CHANGE, LogEntry  # Only if the admin is installed.

        with writing(LogEntry):
            LogEntry.objects.log_actions(request.user.pk, rows, CHANGE, str(message))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return self.refuse_query(request) or super().changelist_view(request, extra_context)

    def refuse_query(self, request: HttpRequest) -> HttpResponse | None:
        """Leads back to the whole list if a database could not take this search or filter."""
        filters = (each for each in request.GET.lists() if each[0] != "q")
        if len(search_terms(request.GET.get("q", ""))) > MAX_TERMS:
            problem = _("A search takes up to %d words or phrases.") % MAX_TERMS
        elif not all(self._is_usable(request, *each) for each in filters):
            problem = str(_("That filter cannot be used, so this is the whole list."))
        elif not all(fits(self.opts.pk, pk) for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)):
            problem = str(_("Nothing was changed, because the selection is not of this list."))
        else:
            return None
        self.message_user(request, problem, messages.ERROR)
        return HttpResponseRedirect(request.path)

    def _is_usable(self, request: HttpRequest, parameter: str, values: list[str]) -> bool:
        """Django passes a filter in the address to the database, whatever it holds."""
        if "\0" in parameter + "".join(values):
            return False
        field, names = None, parameter.split(LOOKUP_SEP)
        with suppress(FieldDoesNotExist, NotRelationField):
            while names:
                model = get_model_from_relation(field) if field else self.model
                field = model._meta.pk if names[0] == "pk" else model._meta.get_field(names[0])
                del names[0]
        if field is None or names == ["isnull"]:
            return True
        if isinstance(field, CharField) and names in (["contains"], ["icontains"], ["startswith"]):
            return True
        if names == ["in"]:
            values = ",".join(values).split(",")
        elif names not in ([], ["exact"], ["iexact"], ["gt"], ["gte"], ["lt"], ["lte"]):
            # Django itself refuses what is not allowed at all.
            return not self.lookup_allowed(parameter, values[0], request)
        return all(fits(field, value) for value in values if value)

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if "\0" in object_id:
            return None
        return super().get_object(request, object_id, from_field or None)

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

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class CallList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        model_admin: Any = self.model_admin
        model_admin.complete(Viewer(request), list(self.result_list))


class CallAdmin(ReadOnlyAdmin):
    """For calls, whose arguments and error text are not for everyone who may list them."""

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return CallList

    def complete(self, viewer: Viewer, calls: list[Any]) -> None:
        """Give a page's rows what its columns need, as those are not given the request."""
        for call in calls:
            call.has_details = viewer.sees_details(call)

    def lookup_allowed(self, lookup: str, value: Any, request: Any = None) -> bool:
        """Django allows any field in the address, and a filter tells what the field holds."""
        return lookup.partition("__")[0] in _FILTERED and super().lookup_allowed(
            lookup, value, request
        )


def admin_url(site: admin.AdminSite, name: str, *args: Any) -> str:
    """The path of one of the site's pages, or "" if it has no such page."""
    try:
        return reverse(f"admin:{name}", args=args, current_app=site.name)
    except NoReverseMatch:
        return ""


View = Callable[..., HttpResponse]


def queued(view: View) -> Any:
    """For a ModelAdmin's view: a POST is one transaction, with the admin's own log entries."""

    @non_atomic_requests  # Or the request's transaction would begin first, without the write lock.
    @wraps(view)
    def wait_for_turn(self: ModelAdmin, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        _queue_session(request.session)
        if request.method != "POST":
            return view(self, request, *args, **kwargs)
        try:
            with writing(self.model):
                return view(self, request, *args, **kwargs)
        except Locked:
            message = _("Nothing was changed, because the database is busy. Try again.")
            self.message_user(request, message, messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    return wait_for_turn


class QueuedAdmin(BaseAdmin):
    @queued
    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().add_view(request, *args, **kwargs)

    @queued
    def change_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().change_view(request, *args, **kwargs)

    @queued
    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().changelist_view(request, *args, **kwargs)

    @queued
    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().delete_view(request, *args, **kwargs)


class CredentialAdmin(QueuedAdmin):
    """For tokens and sessions, whose lists and pages link to the calls that each one made."""

    last_use_column: str  # The link goes there, as the lists have no room for another column.

    class Media:
        css = {"all": ["mcp_tools/records.css"]}

    def calls_filter(self, row: Any) -> dict[str, Any]:
        raise NotImplementedError

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        columns = list(super().get_list_display(request))
        last_use = getattr(self, self.last_use_column)

        @wraps(last_use)
        def with_link(row: Any) -> str:
            page = self.calls_url(request, **self.calls_filter(row))
            return format_html('{}<div><a href="{}">{}</a></div>', last_use(row), page, _("Calls"))

        if not self.calls_url(request):
            return columns
        return [with_link if each == self.last_use_column else each for each in columns]

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if row := context["original"]:
            context["calls_url"] = self.calls_url(request, **self.calls_filter(row))
        return super().render_change_form(request, context, *args, **kwargs)


def _queue_session(session: Any) -> None:
    """The login session is saved after the view, if it holds messages or is renewed each time."""
    if hasattr(session, "model"):  # It is kept in the database.
        save = session.save

        def save_in_turn(*args: Any, **kwargs: Any) -> None:
            with writing(session.model):
                save(*args, **kwargs)

        session.save = save_in_turn


# Themes replace the admin's styles.
# Each theme's app, with the classes that its templates need a ModelAdmin to have.
THEMES = {"unfold": ["unfold.admin.ModelAdmin"], "jazzmin": []}


def installed_theme() -> tuple[str | None, list[str]]:
    """The project's theme, if it has one, and our stylesheets for it."""
    theme = next(filter(apps.is_installed, THEMES), None)
    return theme, ["mcp_tools/themes.css", f"mcp_tools/{theme}.css"] if theme else []


def themed(model_admin: type[BaseAdmin]) -> type[BaseAdmin]:
    """The class to register: the same one, unless the project has a theme that needs more."""
    theme, stylesheets = installed_theme()
    if theme is None:
        return model_admin

    class Themed(BaseAdmin):
        class Media:
            css = {"all": ["mcp_tools/admin.css", *stylesheets]}

        def render(self, *args: Any, **context: Any) -> TemplateResponse:
            return super().render(*args, mcp_theme=theme, theme_stylesheets=stylesheets, **context)

    bases: tuple[type, ...] = (model_admin, Themed, *map(import_string, THEMES[theme]))
    return type(model_admin.__name__, bases, {"__module__": model_admin.__module__})
