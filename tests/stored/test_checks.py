import sys
from unittest import mock

import pytest
from django.core.checks import run_checks

from mcp_tools.stored import queue
from tests.stored.conftest import write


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
    dummy = {"BACKEND": f"{queue.framework().__name__}.backends.dummy.DummyBackend"}
    settings.TASKS = {"default": dummy, "slow": {**dummy, "QUEUES": ["agents"]}}
    configure(TASK_OPTIONS=options)
    assert [problem in each for each in messages("E011")] == ([True] if problem else [])


def test_a_backend_needs_the_task_framework(settings, declare):
    declare(write, approval=True)
    assert messages("E011") == []
    settings.TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
    with mock.patch.dict(sys.modules, {queue.framework().__name__: None}):
        assert "framework cannot be imported" in messages("E011")[0]


@pytest.mark.parametrize(
    "approval, count",
    [(True, 0), ("desk.change_note", 0), ("mcp_tools.cancel_call", 0), ("desk.change_notes", 1)],
)
def test_an_approval_names_a_permission_that_exists(declare, approval, count):
    declare(write, approval=approval)
    assert len(messages("W030")) == count
