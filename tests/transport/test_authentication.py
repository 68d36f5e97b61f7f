import base64
import json
from datetime import timedelta

import pytest
from django.db import connection
from django.test import Client as Browser
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from mcp_tools.models import AccessToken, Session
from tests.site.desk.models import Member
from tests.support.http import SESSION


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda: AccessToken.objects.all().delete(), "not valid"),
        (lambda: AccessToken.objects.get().revoke(), "revoked"),
        (lambda: AccessToken.objects.update(expires_at=timezone.now()), "expired"),
        (lambda: Member.objects.update(is_active=False), "inactive"),
    ],
)
def test_a_token_stops_working_at_once(http, spoil, cause):
    assert http.tools()
    spoil()
    reply = http.send("tools/list")
    assert reply.headers["WWW-Authenticate"] == 'Bearer realm="mcp"'
    assert reply.status == 401 and cause in reply.refusal[2]


def test_a_token_is_stored_only_as_a_hash(http):
    assert http.token not in str(AccessToken.objects.values().get())
    assert (
        http.send("tools/list", headers={"Authorization": f"bearer  {http.token} "}).status == 200
    )


def test_anonymous_access_is_opt_in_and_never_a_fallback(http, configure):
    anonymous = http.but(token=None)
    assert anonymous.send("tools/list").status == anonymous.post(b"").status == 401
    configure(ALLOW_ANONYMOUS=True, AUDIT="off", THROTTLE=None)
    assert (
        anonymous.text("add_numbers", a=1) == anonymous.on(SESSION).text("add_numbers", a=1) == "2"
    )
    assert http.but(token="wrong").send("tools/list").status == 401
    assert http.on(SESSION).but(token=None).send("ping").status == 404


def test_a_cookie_counts_only_with_its_authenticator_and_a_csrf_token(http, clerk, configure):
    client = http.but(token=None, browser=Browser(enforce_csrf_checks=True))
    client.browser.force_login(clerk)
    configure(ALLOW_ANONYMOUS=True)
    assert json.loads(client.text("describe_caller"))["user"] == ""
    configure(AUTHENTICATION_CLASSES=["rest_framework.authentication.SessionAuthentication"])
    assert "CSRF" in client.send("tools/list").refusal[2]
    client.browser.cookies["csrftoken"] = client.headers["X-CSRFToken"] = "c" * 32
    assert json.loads(client.on(SESSION).text("describe_caller"))["user"] == "clerk@example.com"


def test_any_drf_authenticator_works(http, configure):
    configure(AUTHENTICATION_CLASSES=["rest_framework.authentication.BasicAuthentication"])
    assert http.send("tools/list").headers["WWW-Authenticate"].startswith("Basic")
    basic = base64.b64encode(b"clerk@example.com:clerk").decode()
    assert http.send("tools/list", headers={"Authorization": f"Basic {basic}"}).status == 200


def test_the_view_is_exempt_from_login_and_atomic_requests(http, settings, monkeypatch):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert http.text("add_numbers", a=1) == "2"


def test_a_session_records_its_client_and_belongs_to_its_user(http, clerk, boss):
    client = http.on(SESSION)
    session = Session.objects.get()
    assert (session.user, session.revision, session.client_name) == (clerk, SESSION, "tests")
    assert session.capabilities == {"elicitation": {}}
    assert len(client.session) >= 43 and client.session not in str(Session.objects.values().get())
    stranger = client.but(token=AccessToken.objects.issue(boss)[1])
    assert stranger.send("ping").status == stranger.post(b"", method="DELETE").status == 404
    assert client.but(session=None).send("ping").status == 400
    assert client.send("ping", headers={"MCP-Protocol-Version": "1999"}).status == 400
    assert client.post(b"", method="DELETE").status == 204
    assert client.send("ping").status == 404


def test_use_extends_a_session_with_at_most_one_write_a_minute(http):
    client, now = http.on(SESSION), timezone.now()
    Session.objects.update(
        last_seen_at=now - timedelta(days=29), expires_at=now + timedelta(days=1)
    )
    client.result("ping")
    assert Session.objects.get().expires_at > now + timedelta(days=29)
    with CaptureQueriesContext(connection) as queries:
        client.result("ping")
    assert all(query["sql"].startswith("SELECT") for query in queries)


@pytest.mark.django_db(transaction=True)
def test_an_expired_session_is_gone_and_new_ones_sweep_it_away(http, monkeypatch):
    client = http.on(SESSION)
    Session.objects.update(expires_at=timezone.now())
    assert client.send("ping").status == 404
    monkeypatch.setattr("mcp_tools.database.rows._next_sweeps", {})
    http.on(SESSION)
    assert Session.objects.count() == 1
