"""Registration and consent."""

import base64
import hashlib
import io
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
from django.core.management import call_command
from django.utils import timezone
from oauth2_provider.models import AccessToken, Application
from oauth2_provider.oauth2_backends import get_oauthlib_core

from mcp_tools.models import ToolCall
from tests.oauth.conftest import issue

pytestmark = pytest.mark.django_db

VERIFIER = "v" * 50
CHALLENGE = (
    base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
)
CALLBACK = "http://localhost:4000/callback"


def register(client, **changes):
    metadata = {
        "client_name": "<b>Agent</b>",
        "redirect_uris": [CALLBACK],
        "token_endpoint_auth_method": "none",
    }
    return client.post("/oauth/register/", metadata | changes, content_type="application/json")


def authorize(client, client_id, **changes):
    query = {
        "client_id": client_id,
        "response_type": "code",
        "redirect_uri": CALLBACK,
        "resource": "http://testserver/mcp",
        "scope": "mcp:read",
        "state": "s",
        "code_challenge": CHALLENGE,
        "code_challenge_method": "S256",
    }
    return client.get(
        "/oauth/authorize/", {k: v for k, v in (query | changes).items() if v is not None}
    )


def decide(client, page, **decision):
    form = {name: value for name, value in page.context["form"].initial.items() if value}
    return dict(
        parse_qsl(urlsplit(client.post("/oauth/authorize/", form | decision)["Location"]).query)
    )


@pytest.mark.parametrize("how", ["registration", "document"])
def test_a_client_gets_from_consent_to_a_call(client, http, clerk, settings, how):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    client_id = (
        register(client).json()["client_id"]
        if how == "registration"
        else "https://agent.example/client.json"
    )
    login = authorize(client, client_id)
    assert login.url.startswith("/login/") and login["Cross-Origin-Opener-Policy"] == "unsafe-none"
    client.force_login(clerk)
    other_port = "http://localhost:5111/callback"
    page = authorize(client, client_id, redirect_uri=other_port)
    name = "&lt;b&gt;Agent" if how == "registration" else "agent.example"
    assert all(text in page.text for text in (name, clerk.email, "Look things up", other_port))
    assert page["X-Frame-Options"] == "DENY"
    returned = decide(client, page, allow="true")
    assert (returned["iss"], returned["state"]) == ("http://testserver", "s")
    client.logout()
    exchange = {
        "grant_type": "authorization_code",
        "code": returned["code"],
        "client_id": client_id,
    }
    tokens = client.post(
        "/oauth/token/", {**exchange, "redirect_uri": other_port, "code_verifier": VERIFIER}
    ).json()
    assert http.but(token=tokens["access_token"]).text("add_numbers", a=1) == "2"
    assert tokens["access_token"] not in str(list(AccessToken.objects.values()))
    assert ToolCall.objects.get().token_name in ("<b>Agent</b>", "Documented client")
    client.force_login(clerk)
    assert authorize(client, client_id, approval_prompt="auto").status_code == 200


def test_a_refusal_names_the_issuer_too(client, clerk):
    client.force_login(clerk)
    returned = decide(client, authorize(client, register(client).json()["client_id"]))
    assert returned == {"error": "access_denied", "state": "s", "iss": "http://testserver"}


def test_only_s256_gets_a_code(client, clerk):
    client.force_login(clerk)
    client_id = register(client).json()["client_id"]
    assert "error=invalid_request" in authorize(client, client_id, code_challenge=None)["Location"]
    plain = authorize(client, client_id, code_challenge_method="plain")
    assert "code" not in decide(client, plain, allow="true")
    metadata = client.get("/.well-known/oauth-authorization-server").json()
    assert metadata["code_challenge_methods_supported"] == ["S256"]


@pytest.mark.parametrize(
    "changes, status",
    [
        ({"redirect_uris": ["cursor://anysphere.cursor-mcp/oauth/callback"]}, 201),
        (
            {"grant_types": ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"]},
            201,
        ),
        ({"redirect_uris": ["javascript://x/%0Aalert(1)"]}, 400),
        ({"redirect_uris": ["http://agent.example/callback"]}, 400),
        ({"redirect_uris": ["http://[/"]}, 400),
        ({"grant_types": ["client_credentials"]}, 400),
        ({"client_name": "a\0b"}, 400),
        ({"client_name": 5}, 400),
    ],
    ids=str,
)
def test_what_may_register(client, changes, status):
    assert register(client, **changes).status_code == status


def test_a_client_cannot_edit_its_way_past_the_limits(client, clerk):
    registered = register(client, token_endpoint_auth_method="client_secret_post").json()
    credentials = {key: registered[key] for key in ("client_id", "client_secret")}
    Application.objects.update(redirect_uris="http://agent.example/callback")
    client.force_login(clerk)
    for uri in ("http://agent.example/callback", ""):
        assert authorize(client, registered["client_id"], redirect_uri=uri).status_code == 400
    Application.objects.update(authorization_grant_type="client-credentials")
    reply = client.post("/oauth/token/", {"grant_type": "client_credentials", **credentials})
    assert reply.json()["error"] == "unauthorized_client"


def test_registration_is_throttled(client, configure):
    configure(OAUTH_REGISTRATION_THROTTLE="1/hour")
    assert register(client).status_code == 201
    client.defaults["HTTP_X_FORWARDED_FOR"] = "192.0.2.1"
    refused = register(client)
    assert refused.status_code == 429 and int(refused["Retry-After"]) > 3000


def test_cleanup_removes_only_unused_registrations(client, clerk):
    for name in ("unused", "used", "staff's"):
        register(client, client_name=name)
    issue(clerk, application=Application.objects.get(name="used"))
    Application.objects.filter(name="staff's").update(registration_source="manual")
    Application.objects.update(created=timezone.now() - timedelta(days=8))
    register(client, client_name="new")
    call_command("mcp", "cleanup", stdout=io.StringIO())
    assert {each.name for each in Application.objects.all()} == {"used", "staff's", "new"}


def test_fetching_documents_is_throttled_too(client, clerk, configure):
    configure(OAUTH_REGISTRATION_THROTTLE="1/hour")
    client.force_login(clerk)
    pages = [authorize(client, f"https://agent.example/{name}.json") for name in "aba"]
    assert [page.status_code for page in pages] == [200, 400, 200]


def test_a_registration_is_checked_when_it_is_changed(client):
    registered = register(client).json()
    reply = client.put(
        registered["registration_client_uri"],
        {**registered, "redirect_uris": ["http://agent.example/callback"]},
        content_type="application/json",
        headers={"Authorization": f"Bearer {registered['registration_access_token']}"},
    )
    assert reply.json()["error"] == "invalid_redirect_uri"


@pytest.mark.parametrize("source, valid", [("dcr", False), ("manual", True)])
def test_a_strangers_token_opens_no_other_api(client, rf, clerk, source, valid):
    register(client)
    Application.objects.update(registration_source=source)
    token = issue(clerk, application=Application.objects.get(), resource=[])
    request = rf.get("/api/", headers={"Authorization": f"Bearer {token.token}"})
    assert get_oauthlib_core().verify_request(request, scopes=[])[0] is valid


def test_a_bad_request_is_no_way_to_send_a_browser_to_a_strangers_site(client, clerk):
    client.force_login(clerk)
    target = "https://stranger.example/"
    client_id = register(client, redirect_uris=[target]).json()["client_id"]
    page = authorize(client, client_id, redirect_uri=target, code_challenge=None)
    assert page.status_code == 400 and f'href="{target}?error=invalid_request' in page.text


def test_consent_to_a_client_that_has_since_gone_is_refused(client, clerk):
    client.force_login(clerk)
    page = authorize(client, register(client).json()["client_id"])
    form = {name: value for name, value in page.context["form"].initial.items() if value}
    Application.objects.all().delete()
    assert client.post("/oauth/authorize/", {**form, "allow": "true"}).status_code == 400


@pytest.mark.parametrize(
    "path", ["/.well-known/oauth-protected-resource/mcp", "/oauth/register/", "/oauth/token/"]
)
def test_a_page_on_an_allowed_origin_can_sign_in(client, configure, path):
    configure(ALLOWED_ORIGINS=["https://app.example"])
    asking = {"Origin": "https://app.example", "Access-Control-Request-Headers": "content-type"}
    reply = client.options(path, headers=asking)
    assert reply["Access-Control-Allow-Origin"] == "https://app.example"
    assert "content-type" in reply["Access-Control-Allow-Headers"]


@pytest.mark.parametrize("target", ["javascript:alert(1)//", "https://stranger.example/"])
@pytest.mark.parametrize("known", [False, True])
def test_only_a_validated_redirect_uri_is_linked_to_or_followed(client, clerk, target, known):
    client.force_login(clerk)
    client_id = register(client).json()["client_id"]
    form = {k: v for k, v in authorize(client, client_id).context["form"].initial.items() if v}
    form |= {"client_id": client_id if known else "gone", "redirect_uri": target}
    pages = [
        authorize(client, form["client_id"], redirect_uri=target),
        *(
            client.post("/oauth/authorize/", form | decision, headers=headers)
            for decision in ({}, {"allow": "true"}, {"allow": "true", "resource": "nonsense"})
            for headers in ({}, {"Sec-Fetch-Mode": "navigate"})
        ),
    ]
    for page in pages:
        assert page.status_code == 400 and target not in page.text and "Location" not in page
