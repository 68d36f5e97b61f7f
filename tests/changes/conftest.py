import pytest
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.test import modify_settings

from mcp_tools.changes.log import changes_of
from mcp_tools.models import ToolCall
from tests.changes.models import MODELS


@pytest.fixture(scope="module")
def tables(django_db_setup, django_db_blocker):
    with modify_settings(INSTALLED_APPS={"append": "tests.changes"}):
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in MODELS:
                editor.create_model(model)
        yield
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in reversed(MODELS):
                editor.delete_model(model)


@pytest.fixture(autouse=True)
def _fresh_content_types():
    """Those of these models are made by a test, and rolled back with it."""
    yield
    ContentType.objects.clear_cache()


@pytest.fixture
def run(registry, mcp):
    """Call a function as a tool, and give the changes that were stored."""

    def run(function, *, fails=False, **options):
        name = f"tool{len(registry.tools)}"
        registry.tool(function, name=name, description="Writes.", **options)
        result = mcp.call_tool(name)
        assert bool(result.is_error) == fails, result
        return changes_of(ToolCall.objects.get(tool=name))

    return run
