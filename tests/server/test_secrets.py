"""What must never reach the audit log, and what must."""

import html
import re
from urllib.parse import quote, quote_plus

import pytest
from django.views.debug import get_default_exception_reporter_filter

from mcp_tools import ToolError
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.testing import MCPError

MASK = "********"
SECRET_NAMES = """apiKey APIKey API_KEY APIKEY x-api-key apikeys password1 newPassword passwd
pwd db_pass passphrase passcode accesstoken refresh_tokens csrfmiddlewaretoken client_secret auth
oauth Authorization authToken Cookie Set-Cookie HTTP_COOKIE signature privatekey passwordhash jwt
PASSWORD credentials sessionid user[password]""".split()  # noqa: SIM905
OTHER_NAMES = """author authors authority keywords keyboard passengers passport compass
monkey capital therapist secretary tokenizer design AUTHOR
coAuthor bypass""".split()  # noqa: SIM905


@pytest.fixture
def stored(registry, mcp):
    """The arguments and the detail that are stored, for a tool that fails with `said`."""

    def stored(data, said="No."):
        def fail(data: dict | list | str):
            raise ToolError(said)

        registry.tool(fail)
        mcp.call_tool("fail", data=data)
        row = ToolCall.objects.get()
        return row.arguments["data"], row.detail

    return stored


def test_names_are_matched_by_whole_words(stored):
    data, _ = stored(dict.fromkeys(SECRET_NAMES + OTHER_NAMES, "value"))
    assert data == dict.fromkeys(SECRET_NAMES, MASK) | dict.fromkeys(OTHER_NAMES, "value")


def test_names_that_the_project_hides_are_masked_too(stored, monkeypatch):
    hidden = re.compile("AUTH|KEY|IBAN", re.I)
    monkeypatch.setattr(get_default_exception_reporter_filter(), "hidden_settings", hidden)
    assert stored({"payeeiban": "DE1", "author": "Ann"})[0] == {"payeeiban": MASK, "author": "Ann"}


def test_a_misspelt_tool_stores_no_values(mcp):
    with pytest.raises(MCPError):
        mcp.call_tool("unlok", pin="9182", more={"pin": 9182})
    assert ToolCall.objects.get().arguments == {"pin": MASK, "more": MASK}


@pytest.mark.parametrize(
    "echo",
    [
        quote,
        quote_plus,
        html.escape,
        lambda text: quote(text, safe="!'/"),
        lambda text: quote(quote(text)),
        lambda text: re.sub("%..", lambda escape: escape[0].lower(), quote(text)),
    ],
)
def test_an_encoded_echo_is_masked(stored, echo):
    secret = "it's p@ss/wörd&1!"
    _, detail = stored({"password": secret}, f"404 for https://x.example/a?p={echo(secret)} (5%)")
    assert detail == f"404 for https://x.example/a?p={MASK} (5%)"


@pytest.mark.parametrize(
    "text",
    [
        "postgres://shop:{}@db.example/shop",
        "redis://:{}@cache.example",
        "https://{}@git.example/repo",
        "https://x.example/a?page=2&access_token={}&author=Ann",
        "https://x.example/#id_token={}",
        "https://x.example/?X-Amz-Signature={}",
        "https://x.example/?next=/b?apiKey={}",
        "https://x.example/?user%5Bpassword%5D={}",
        "host=db password={} dbname=shop",
        "Accept: */*\nCookie: {}\nHost: x",
        "curl -H 'Authorization: {}' -v x.example",
    ],
)
def test_a_secret_inside_text_is_masked(stored, text):
    data, detail = stored(text.format("hunter2"), f"Not hunter2, nor {text.format('other')}")
    assert (data, detail) == (text.format(MASK), f"Not {MASK}, nor {text.format(MASK)}")


@pytest.mark.parametrize(
    "data",
    [
        {"Cookie": "theme=dark; id=hunter2hunter2"},
        [["Cookie", "id=hunter2hunter2"]],
        [{"name": "Authorization", "value": "Bearer hunter2hunter2"}],
        "https://x.example/?next=" + quote("/b?token=hunter2hunter2", safe=""),
    ],
    ids=str,
)
def test_a_credential_is_masked_wherever_it_is_wrapped(stored, data):
    assert "hunter2" not in str(stored(data, "hunter2hunter2 is unknown."))


@pytest.mark.parametrize(
    "text",
    ["db:\n  password: {}\n  port: 5", '- api_key: "{}" # old', "Sent {{'token': '{}', 'n': 'b'}}"],
)
def test_a_secret_after_a_colon_is_masked(stored, text):
    assert stored(text.format("hunter2"), text.format("other")) == (text.format(MASK),) * 2


def test_our_own_token_is_masked_anywhere(stored, mcp, clerk):
    secret = AccessToken.objects.issue(clerk)[1]
    data, detail = stored({"note": f"Use {secret}.", secret: secret}, f"Bad: {secret}")
    assert (data, detail) == ({"note": f"Use {MASK}.", MASK: MASK}, f"Bad: {MASK}")
    with pytest.raises(MCPError):
        mcp.call_tool(secret)
    assert ToolCall.objects.latest("pk").tool == MASK


@pytest.mark.parametrize(
    "data",
    [
        "https://x.example:8000/@ann?author=Ann&keywords=a%20b&to=ann@x.example",
        "[Draft] The author: Ann. 1+1=2, 100%",
        "mcp_tools_accesstoken_changelist_with_a_very_long_name",
        ["key", "ring"],
        "password: This field is required.\nauthor: Ann",
    ],
    ids=str,
)
def test_ordinary_text_is_stored_as_it_is(stored, data):
    assert stored(data, str(data)) == (data, str(data))


def test_text_with_too_much_to_look_through_is_cut_and_masked(stored):
    data, _ = stored("token=hunter2&" + "a=1&" * 60_000)
    assert data.startswith(f"token={MASK}&a=1") and "[cut: " in data
