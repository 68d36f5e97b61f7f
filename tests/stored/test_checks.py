import sys

import django
import django_tasks
import pytest
from django.core.checks import run_checks

from mcp_tools.models import StoredCall
from tests.stored.conftest import start, write

FRAMEWORK = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"


def messages(id):
    return [each.msg for each in run_checks(tags=["mcp_tools"]) if each.id == f"mcp_tools.{id}"]


@pytest.mark.parametrize(
    "options, problem",
    [
        ({}, None),
        ({"backend": "slow", "queue_name": "agents"}, None),
        ({"backend": "slw"}, "no backend named 'slw'"),
        ({"queue_name": "agents"}, "'agents'"),
        ({"queue": "agents"}, "'queue'"),
    ],
)
def test_task_options_have_to_fit_the_backends(settings, configure, declare, options, problem):
    declare(write, background=True)
    dummy = {"BACKEND": f"{FRAMEWORK}.backends.dummy.DummyBackend"}
    settings.TASKS = {"default": dummy, "slow": {**dummy, "QUEUES": ["agents"]}}
    configure(TASK_OPTIONS=options)
    assert [problem in each for each in messages("E011")] == ([True] if problem else [])


def test_a_backend_needs_the_task_framework(settings, declare):
    declare(write, approval=True)
    assert messages("E011") == []
    settings.TASKS = {"default": {"BACKEND": "not_installed.DatabaseBackend"}}
    assert "cannot be imported" in messages("E011")[0]


@pytest.fixture
def undeclared():
    """The task is declared when its module is imported, for the backend of that moment."""
    sys.modules.pop("mcp_tools.stored.tasks", None)
    yield
    sys.modules.pop("mcp_tools.stored.tasks", None)


def test_a_backend_of_the_backport_gets_the_backports_task(
    settings, registry, mcp, undeclared, django_capture_on_commit_callbacks
):
    registry.tool(write, background=True)
    dummy = {"BACKEND": "django_tasks.backends.dummy.DummyBackend", "QUEUES": []}
    settings.TASKS = {"default": dummy}
    with django_capture_on_commit_callbacks(execute=True):
        call_id = start(mcp, text="a")
    (queued,) = django_tasks.default_task_backend.results
    assert type(queued.task).__module__ == "django_tasks.base" and queued.args == [call_id]


def test_a_call_that_could_never_be_queued_fails_at_once(settings, registry, mcp, undeclared):
    registry.tool(write, background=True)
    dummy = {"BACKEND": f"{FRAMEWORK}.backends.dummy.DummyBackend", "QUEUES": ["other"]}
    settings.TASKS = {"default": dummy}
    assert mcp.call_tool("write", {"text": "a"}).is_error and not StoredCall.objects.exists()


@pytest.mark.parametrize(
    "approval, count",
    [(True, 0), ("desk.change_note", 0), ("mcp_tools.cancel_call", 0), ("desk.change_notes", 1)],
)
def test_an_approval_names_a_permission_that_exists(declare, approval, count):
    declare(write, approval=approval)
    assert len(messages("W030")) == count
