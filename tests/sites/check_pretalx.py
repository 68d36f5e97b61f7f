"""pretalx, opened with register_api() alone, against its own REST API. Run by `make test-sites`."""

import io
import json
import random
from collections import Counter
from functools import partial

import django.test
import pytest
from django.core import checks
from django.core.management import call_command
from django_scopes import scopes_disabled
from pretalx.common.models import ActivityLog
from pretalx.event.models import Event, Team
from pretalx.person.models import User, UserApiToken
from pretalx.person.models.auth_token import ENDPOINTS, WRITE_PERMISSIONS
from pretalx.submission.models import Submission

from mcp_tools import Registry, registry
from mcp_tools.drf import register_api
from mcp_tools.models import AccessToken
from mcp_tools.secrets.masking import MASK
from mcp_tools.testing import MCPClient
from tests.support.http import InProcess, Routed, text_of

EVENT = {"event": "democon"}
LISTS = {
    "list_event": ("events/", {}),
    "list_team": ("organisers/democonorg/teams/", {"organiser": "democonorg"}),
    **{
        f"list_{name}": (f"events/democon/{path}/", EVENT)
        for name, path in {
            "access_code": "access-codes",
            "answer": "answers",
            "feedback": "feedback",
            "mail_template": "mail-templates",
            "question": "questions",
            "question_option": "question-options",
            "review": "reviews",
            "room": "rooms",
            "schedule": "schedules",
            "slots": "slots",
            "speaker": "speakers",
            "speaker_information": "speaker-information",
            "submission": "submissions",
            "submission_type": "submission-types",
            "tag": "tags",
            "track": "tracks",
        }.items()
    },
}


@pytest.fixture(scope="session", autouse=True)
def users(django_db_setup, django_db_blocker):
    """The rows are committed, as the router's threads have connections of their own."""
    with django_db_blocker.unblock():
        with scopes_disabled():
            admin = User.objects.create(email="admin@example.com", is_administrator=True)
            random.seed(1)  # The command seeds only Faker.
            call_command("create_test_event", seed="1", stdout=io.StringIO())
            fill_empty_lists(Event.objects.get())
            speaker = User.objects.filter(profiles__submissions__isnull=False).earliest("pk")
            reviewer = User.objects.filter(reviews__isnull=False).earliest("pk")
            Team.objects.get(name="DemoCon Reviewers").members.add(reviewer)
        call_command("mcp", "enable", "create_submission", stdout=io.StringIO())
        call_command("mcp", "enable", "accept_submission", stdout=io.StringIO())
        yield {"administrator": admin, "reviewer": reviewer, "speaker": speaker}


def fill_empty_lists(event):
    """pretalx's own test event has none of these, and two empty lists would prove little."""
    talk = event.submissions.filter(state="confirmed").earliest("pk")
    question = event.questions.create(question="Level?", variant="choices", target="submission")
    question.options.create(answer="Beginner")
    question.answers.create(submission=talk, answer="Beginner")
    event.tags.create(tag="keynote", color="#000000")
    event.submitter_access_codes.create()
    event.information.create(title="Arrival", text="Use the side door.")
    talk.feedback.create(review="Clear.")


def connect(user, way=InProcess):
    return way(token=AccessToken.objects.issue(user, "test")[1])


def over_rest(user, path, **query):
    endpoints = dict.fromkeys(ENDPOINTS, WRITE_PERMISSIONS)
    token = UserApiToken.objects.create(user=user, all_events=True, endpoints=endpoints)
    headers = {"Authorization": f"Token {token.token}"}
    return django.test.Client().get(f"/api/{path}", query, headers=headers)


def masked(response):
    def mask(row):
        return row | {"invitation_token": MASK} if row.get("invitation_token") else row

    return json.loads(response.content, object_hook=mask)


def without_links(page):
    """A tool gives the arguments for the next page, where REST gives its URL."""
    if isinstance(page, list):
        return {"results": page}
    return {**page, "next": bool(page["next"]), "previous": bool(page["previous"])}


def test_every_view_is_offered(users):
    assert checks.run_checks(tags=["mcp_tools"]) == []
    assert [tool.name for tool in registry.tools.values() if not tool.definition()] == []
    tools = connect(users["administrator"]).tools()
    assert {name for name in tools if name.startswith("list_")} == {*LISTS} and len(LISTS) == 18
    assert "destroy_submission" in registry.tools and "destroy_submission" not in tools


@pytest.mark.parametrize("way", [InProcess, Routed])
@pytest.mark.parametrize("role", ["administrator", "reviewer", "speaker"])
@pytest.mark.parametrize("tool", LISTS)
def test_a_list_equals_rests(users, tool, role, way):
    (path, arguments), client = LISTS[tool], connect(users[role], way)
    expected, result = over_rest(users[role], path), client.call(tool, **arguments)
    if role == "administrator":
        assert expected.status_code == 200 and without_links(expected.json())["results"]
    if expected.status_code != 200:
        assert result["isError"] and text_of(result) == expected.json()["detail"]
        return
    assert without_links(json.loads(text_of(result))) == without_links(masked(expected))


def every_row_over_rest(user, path):
    rows, number = [], 1
    while True:
        page = without_links(masked(over_rest(user, path, page=number)))
        rows, number = rows + page["results"], number + 1
        if not page.get("next"):
            return rows


@pytest.mark.parametrize("role", ["administrator", "reviewer", "speaker"])
@pytest.mark.parametrize("tool", LISTS)
def test_a_count_and_a_grouping_equal_rests(users, tool, role):
    (path, arguments), client = LISTS[tool], connect(users[role])
    table = tool.removeprefix("list_")
    ask = partial(client.call, "query_data", filters={table: arguments})
    counted = ask(sql=f"SELECT count(*) FROM {table}")
    if over_rest(users[role], path).status_code != 200:
        assert counted["isError"]
        return
    rows = every_row_over_rest(users[role], path)
    assert counted["structuredContent"]["rows"] == [[len(rows)]]
    if not rows:
        return
    # By the key with the fewest values, of those that have several and are plain numbers or words.
    plain = [key for key in rows[0] if all(is_plain(row.get(key, [])) for row in rows)]
    groups = {key: Counter(row[key] for row in rows) for key in plain}
    key = min(plain, key=lambda key: (len(groups[key]) < 2, len(groups[key])))
    described = json.loads(client.text("describe_data", tables=[table], filters={table: arguments}))
    column = key if key in described["tables"][table] else f"{key}_id"
    grouped = ask(sql=f'SELECT "{column}", count(*) FROM {table} GROUP BY 1')
    assert dict(grouped["structuredContent"]["rows"]) == groups[key]


def is_plain(value):
    return value is None or isinstance(value, int) or (isinstance(value, str) and value.isalpha())


def test_filters_and_later_pages_equal_rests(users):
    admin = users["administrator"]
    query = {"state": ["confirmed"], "expand": "track", "page_size": 5}
    first = json.loads(connect(admin).text("list_submission", **EVENT, **query))
    second = json.loads(connect(admin).text("list_submission", **first["next"]))
    expected = masked(over_rest(admin, "events/democon/submissions/", **query, page=2))
    assert second["results"] == expected["results"] and second["results"][0]["track"]["name"]


@pytest.mark.parametrize("way", [InProcess, Routed])
def test_a_create_and_an_accept_reach_the_activity_log(users, way):
    client = connect(users["administrator"], way)
    kind = json.loads(client.text("list_submission_type", **EVENT))["results"][0]["id"]
    talk = {"title": "On tools", "abstract": "Short.", "content_locale": "en"}
    code = json.loads(client.text("create_submission", **EVENT, **talk, submission_type=kind))[
        "code"
    ]
    assert json.loads(client.text("accept_submission", **EVENT, code=code))["state"] == "accepted"
    with scopes_disabled():
        row = Submission.objects.get(code=code)
        entries = ActivityLog.objects.filter(object_id=row.pk, content_type__model="submission")
        logged = set(entries.values_list("action_type", "person"))
    person = users["administrator"].pk
    assert logged >= {("pretalx.submission.create", person), ("pretalx.submission.accept", person)}


def test_a_speaker_cannot_accept_and_no_one_reaches_an_unknown_event(users):
    with scopes_disabled():
        talk = Submission.objects.filter(state="rejected").earliest("pk")
    assert connect(users["speaker"]).call("accept_submission", **EVENT, code=talk.code)["isError"]
    talk.refresh_from_db()
    assert talk.state == "rejected"
    assert "404" in text_of(connect(users["administrator"]).call("list_room", event="nowhere"))


def test_without_auth_the_log_names_the_option(users, caplog):
    admin, plain = users["administrator"], Registry("plain")
    register_api("api/", registry=plain)
    client = MCPClient(registry=plain, auth=AccessToken.objects.issue(admin, "test")[0])
    assert client.call_tool("list_room", EVENT).is_error and "auth=None" in caplog.text
