"""What real clients say about themselves."""

import pytest
from oauth2_provider.models import Application

from mcp_tools.protocol.errors import Unavailable
from tests.oauth.flows import Agent, works
from tests.oauth.test_sign_in import CALLBACK, register

pytestmark = pytest.mark.django_db

URL = "https://agent.example/client.json"
NAMES = [
    "\N{WOMAN}\N{ZERO WIDTH JOINER}\N{PERSONAL COMPUTER} Agent",
    "نرم\N{ZERO WIDTH NON-JOINER}افزار",
    "סוכן\N{RIGHT-TO-LEFT MARK} 2",
    "\N{WAVING BLACK FLAG}\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
    "Schreib\N{SOFT HYPHEN}hilfe",
]
UNUSABLE = [
    "windsurf://callback",
    "com.example.agent:/callback",
    "urn:ietf:wg:oauth:2.0:oob",
    "javascript://x/%0Aalert(1)",
    "http://agent.example/callback",
    "https://agent.example/a http://agent.example/b",
    "https://agent.example/#fragment",
    "http://[/",
    "http://localhost:99999/",
    "",
]


@pytest.fixture
def documented(monkeypatch, clerk):
    def documented(**changes):
        document = {"client_id": URL, "redirect_uris": [CALLBACK], **changes}
        monkeypatch.setattr("tests.site.stand_ins.Web.fetch", lambda *args: (document, 300))
        return Agent.of(clerk, URL)

    return documented


@pytest.mark.parametrize(
    "changes",
    [
        {
            "token_endpoint_auth_method": "private_key_jwt",
            "token_endpoint_auth_methods_supported": ["private_key_jwt", "none"],
        },
        {"token_endpoint_auth_methods_supported": ["tls_client_auth", "none"]},
        {"redirect_uris": [*UNUSABLE, CALLBACK]},
        {"client_name": None, "grant_types": None},
        *({"client_name": name} for name in NAMES),
    ],
    ids=ascii,
)
@pytest.mark.parametrize("how", ["registration", "document"])
def test_a_client_that_offers_something_we_support_signs_in(documented, clerk, how, changes):
    agent = documented(**changes) if how == "document" else Agent.of(clerk, **changes)
    assert works(agent.sign_in())
    stored = Application.objects.get()
    assert stored.redirect_uris == CALLBACK
    assert not changes.get("client_name") or stored.name == changes["client_name"]


def test_a_document_with_no_method_in_common_gets_a_page_that_says_so(documented):
    page = documented(token_endpoint_auth_method="private_key_jwt").ask()
    assert page.status_code == 400 and "does not support" in page.text


def test_a_documents_name_cannot_reorder_the_page(documented):
    assert "Safe\ufffdx" in documented(client_name="Safe\N{RIGHT-TO-LEFT OVERRIDE}x").ask().text


@pytest.mark.parametrize("character", ["\0", "\n", "\x1b", "\N{RIGHT-TO-LEFT OVERRIDE}"], ids=ascii)
def test_a_control_character_in_a_name_is_named(client, character):
    refusal = register(client, client_name=f"a{character}b").json()
    assert f"control character U+{ord(character):04X}" in refusal["error_description"]


@pytest.mark.parametrize("name", ["\u200b", "\u3164", "\u2800 \ufe0f\u200d", "\uffa0"], ids=ascii)
@pytest.mark.parametrize("how", ["registration", "document", "stored"])
def test_a_name_that_cannot_be_seen_is_no_name(documented, clerk, how, name):
    agent = documented(client_name=name) if how == "document" else Agent.of(clerk, client_name=name)
    agent.sign_in()
    assert Application.objects.get().name == ""
    if how == "stored":
        Application.objects.update(name=name)
    for page in (agent.ask(), agent.browser.get("/connected-apps/")):
        assert "<bdi>An unnamed application</bdi>" in page.text


def test_a_long_name_is_refused_in_a_request_and_shortened_in_a_document(client, documented):
    assert register(client, client_name="n" * 255).status_code == 201
    refusal = register(client, client_name="n" * 256).json()["error_description"]
    assert refusal == "client_name has 256 characters. Send at most 255."
    assert works(documented(client_name="n" * 400).sign_in())
    assert Application.objects.get(client_id=URL).name == "n" * 254 + "…"


@pytest.mark.parametrize("uri", UNUSABLE)
def test_with_no_usable_redirect_the_refusal_says_what_would_do(client, uri):
    refusal = register(client, redirect_uris=[uri]).json()
    assert refusal["error"] == "invalid_redirect_uri"
    assert "loopback" in refusal["error_description"] and "cursor" in refusal["error_description"]


@pytest.mark.parametrize("method", ["client_secret_post", "client_secret_basic", None])
def test_a_secret_comes_with_its_expiry(client, method):
    reply = register(client, token_endpoint_auth_method=method).json()
    assert reply["client_secret"] and reply["client_secret_expires_at"] == 0
    assert reply["token_endpoint_auth_method"] == (method or "client_secret_basic")


def test_registration_waits_for_the_cache_to_come_back(client, documented, monkeypatch):
    def down(*args):
        raise Unavailable("The cache is down.")

    monkeypatch.setattr("mcp_tools.calls.limits.throttle", down)
    reply = register(client)
    assert (reply.status_code, reply["Retry-After"]) == (503, "1")
    assert "Try again" in documented().ask().text
