"""A quick look at an action for the system checks, which describe it only if that fails."""

from typing import Any

from django import db
from rest_framework.generics import GenericAPIView

from mcp_tools.drf.actions import Action
from mcp_tools.drf.stand_ins import fake_views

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
