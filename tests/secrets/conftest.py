import gc

import pytest
from django.db import connection
from django.test import modify_settings
from rest_framework import viewsets
from rest_framework.response import Response

from mcp_tools.drf import register_viewset
from tests.secrets.models import MODELS

MASK = "********"
KEY = "live-4f9a2c7e1b8d03aa65c1"


@pytest.fixture(scope="module")
def tables(django_db_setup, django_db_blocker):
    with modify_settings(INSTALLED_APPS={"append": "tests.secrets"}):
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in MODELS:
                editor.create_model(model)
        yield
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in reversed(MODELS):
                editor.delete_model(model)
    gc.collect()  # Django knows of an admin site for as long as it exists.


@pytest.fixture
def call(tables, registry, mcp):
    """The result of a tool that is made from a view, which returns what `answer` does."""

    def call(answer, action="list", **arguments):
        def view(self, request):
            value = answer(request)
            return Response(value) if isinstance(value, dict | list) else value

        name = f"view{len(registry.tools)}"
        register_viewset(type("View", (viewsets.ViewSet,), {action: view}), name, registry=registry)
        return mcp.call_tool(f"{action}_{name}", arguments)

    return call
