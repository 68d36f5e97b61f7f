"""Views to look at outside any call, marked with swagger_fake_view."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django import db
from django.contrib.auth import get_user_model
from django.contrib.auth.models import AnonymousUser
from django.db.models import QuerySet
from django.db.models.base import ModelBase
from rest_framework.generics import GenericAPIView
from rest_framework.views import APIView

from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action, declared_model
from mcp_tools.drf.authentication import sign_in_problem
from mcp_tools.drf.requests import Payload, match_for, request_for
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request


def stand_in_contexts() -> Iterator[Context]:
    """Whom to describe a serializer for: nobody or, if it needs a user, one who is not stored."""
    yield Context(make_request(AnonymousUser()), LATEST.name, Client())
    user: Any = get_user_model()()
    if user.pk is None:  # A queryset refuses to filter by one with no key.
        user.pk = 0
    yield Context(make_request(user), LATEST.name, Client())


def make_view(action: Action, context: Context, auth: Any) -> Any:
    """An instance as it is when dispatch() begins."""
    function: Any = action.view_function
    view, payload = function.cls(**function.initkwargs), Payload()
    request = request_for(action, context, payload, auth)
    request.resolver_match = match_for(action, payload)
    if action.is_of_viewset:
        view.action_map = {action.method: action.name}
    view.args, view.kwargs, view.format_kwarg = (), request.resolver_match.kwargs, None
    view.request = request
    view.request = wrapped = view.initialize_request(request, **view.kwargs)
    negotiated = view.perform_content_negotiation(wrapped, force=True)
    wrapped.accepted_renderer, wrapped.accepted_media_type = negotiated
    wrapped.version, wrapped.versioning_scheme = view.determine_version(wrapped, **view.kwargs)
    return view


def fake_views(action: Action) -> Iterator[Any]:
    for context in stand_in_contexts():
        view = make_view(action, context, None)
        view.swagger_fake_view = True  # How a view knows that it is only being described.
        yield view


def described_view(action: Action) -> Any:
    """The first fake view whose serializer can be built, or else the last."""
    for view in fake_views(action):
        with suppress(Exception):
            if hasattr(view, "get_serializer"):
                _ = view.get_serializer().fields
            break
    return view


def model_of(view: Any) -> Any:
    if isinstance(getattr(view, "queryset", None), QuerySet):
        return view.queryset.model
    with suppress(Exception):
        return view.get_queryset().model
    with suppress(Exception):
        return view.filterset_class._meta.model or view.get_serializer_class().Meta.model
    with suppress(Exception):
        return view.get_serializer_class().Meta.model
    return declared_model(type(view))


def models_of(action: Action) -> list[Any]:
    """That of its rows, and that of its serializer. A view is built only if it declares neither."""
    serializer = action.serializer or action.routed_setting("serializer_class")
    holders = (action.routed_setting("queryset"), getattr(serializer, "Meta", None), action.viewset)
    found = [getattr(each, "model", None) for each in holders]
    if not any(found) and issubclass(action.viewset, GenericAPIView):
        with suppress(Exception):
            found = [model_of(view) for view in fake_views(action)]
    return [each for each in found if isinstance(each, ModelBase)]


def sign_in_problem_of(action: Action) -> str:
    """Where the view's choice of authenticators needs a real request, each call decides."""
    classes = action.routed_setting("authentication_classes")
    is_declared = action.viewset.get_authenticators is APIView.get_authenticators
    if not (is_declared and isinstance(classes, list | tuple)):
        try:
            view = next(fake_views(action))
            view.request = view.request._request
            vars(view).pop("action", None)  # DRF sets it only once it has the authenticators.
            classes = [type(each) for each in view.get_authenticators()]
        except Exception:
            return ""
    classes = [each if isinstance(each, type) else type(each()) for each in classes]
    return sign_in_problem(classes, action.authenticators)


_sound: set[tuple[Any, ...]] = set()


def looks_sound(action: Action) -> bool:
    """Whether its serializer can be built. Raises db.Error, which says nothing about the view."""
    viewset = action.viewset
    if not issubclass(viewset, GenericAPIView):
        return False
    chooses = viewset.get_serializer_class is not GenericAPIView.get_serializer_class
    # Actions with the same serializer stand or fall together, so one look serves them all.
    serializer = action.serializer or action.setting("serializer_class")
    needs_model = action.name == "list" and viewset.queryset is None  # For its filters.
    kin = (viewset, action.version, serializer, chooses and action.name, needs_model)
    try:
        if kin in _sound or any(_builds(view, needs_model) for view in fake_views(action)):
            _sound.add(kin)
    except db.Error:
        raise
    except Exception:
        return False
    return kin in _sound


def _builds(view: Any, needs_model: bool) -> bool:
    try:
        _ = view.get_serializer().fields
        if needs_model:
            _ = view.get_serializer_class().Meta.model
    except db.Error:
        raise
    except Exception:
        return False
    return True
