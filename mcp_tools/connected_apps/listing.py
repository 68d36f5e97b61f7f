"""The one list that the user's page, the admin and the command all show."""

from operator import attrgetter
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db.models import Q, QuerySet

from mcp_tools.connected_apps import App, tokens
from mcp_tools.database.rows import primary


def apps_of(users: list[Any], search: str = "") -> list[App]:
    """What can act as these users now, in their order, and newest first for each."""
    found = [app for source in _sources() for app in source.apps_of(users, search)]
    found.sort(key=attrgetter("since"), reverse=True)
    places = {user.pk: place for place, user in enumerate(users)}
    return sorted(found, key=lambda app: places[app.user.pk])


def find(user: Any, key: str) -> App | None:
    return next((app for app in apps_of([user]) if app.key == key), None)


def users_with_apps(search: str = "") -> QuerySet[Any]:
    has_app = Q()
    for source in _sources():
        for rows in source.rows(search):
            has_app |= Q(pk__in=rows.values("user"))
    model = get_user_model()
    users: QuerySet[Any] = primary(model).filter(has_app).order_by(model.USERNAME_FIELD, "pk")
    return users


def _sources() -> list[Any]:
    """The modules that each give one kind of app, with the functions rows() and apps_of()."""
    if not apps.is_installed("oauth2_provider"):
        return [tokens]
    from mcp_tools.connected_apps import clients

    return [tokens, clients]
