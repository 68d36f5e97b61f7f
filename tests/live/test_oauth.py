"""The official client signs in to a real daphne. Nothing leaves the machine."""

import asyncio
import html
import json
import re
from contextlib import asynccontextmanager
from urllib.parse import parse_qsl, urlsplit

import httpx2
import mcp
import pytest
from mcp.client.auth import AuthorizationCodeResult, OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import OAuthClientMetadata

from tests.oauth.conftest import AUTHENTICATORS
from tests.support.http import text_of


class Memory:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


class Person:
    """Signs in and consents, as someone would in a browser."""

    def __init__(self):
        self.browser, self.granted = httpx2.Client(timeout=60, trust_env=False), []

    async def visit(self, url):
        page = self.browser.get(url, follow_redirects=True)
        if "/login/" in page.url.path:
            credentials = {"username": "clerk@example.com", "password": "clerk"}
            page = self.browser.post(
                page.url, data=self.fields(page) | credentials, follow_redirects=True
            )
        self.granted.append(set(self.fields(page)["scope"].split()))
        self.returned_to = self.browser.post(
            page.url, data=self.fields(page) | {"allow": "true"}
        ).headers["Location"]

    async def come_back(self):
        return AuthorizationCodeResult(**dict(parse_qsl(urlsplit(self.returned_to).query)))

    def fields(self, page):
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)
        return {name: html.unescape(value) for name, value in hidden}


@asynccontextmanager
async def connected(url, person, memory, document=None):
    metadata = OAuthClientMetadata(
        client_name="SDK",
        redirect_uris=["http://localhost:4000/callback"],
        token_endpoint_auth_method="none",
    )
    auth = OAuthClientProvider(
        url, metadata, memory, person.visit, person.come_back, client_metadata_url=document
    )
    async with (
        httpx2.AsyncClient(auth=auth, timeout=60, trust_env=False) as http,
        mcp.Client(
            streamable_http_client(url, http_client=http), mode="legacy" if document else "auto"
        ) as client,
    ):
        yield client, auth


def sign_in_with_the_sdk(url, tool, /, **arguments):
    """Goes from the bare URL to one call. Returns who consented, and the call's text."""
    person = Person()

    async def drive():
        async with connected(url, person, Memory()) as (client, _):
            return text_of(await client.call_tool(tool, arguments))

    return person, asyncio.run(drive())


def test_by_default_one_consent_is_enough_to_write(sites):
    with sites(MCP_TOOLS=AUTHENTICATORS) as site:
        person, _ = sign_in_with_the_sdk(f"{site.serve().url}/mcp", "write_note", text="at once")
        assert person.granted == [{"mcp:read", "mcp:write"}] and site.notes("at once") == 2


@pytest.mark.parametrize("document", [None, "https://agent.example/client.json"])
def test_from_a_bare_url_to_a_call_a_refresh_and_a_step_up(sites, entry, document):
    person, memory = Person(), Memory()

    async def drive(url):
        async with connected(url, person, memory, document) as (client, auth):
            assert "clerk@example.com" in text_of(await client.call_tool("describe_caller"))
            first, auth.context.token_expiry_time = memory.tokens.access_token, 1
            assert text_of(await client.call_tool("add_numbers", {"a": 1})) == "2"
            assert memory.tokens.access_token != first and person.granted == [{"mcp:read"}]
            assert not (await client.call_tool("write_note", {"text": "stepped up"})).is_error

    with sites(MCP_TOOLS={**AUTHENTICATORS, "OAUTH_INITIAL_SCOPES": ["mcp:read"]}) as site:
        asyncio.run(drive(f"{site.serve('daphne', entry).url}/mcp"))
        assert person.granted == [{"mcp:read"}, {"mcp:read", "mcp:write"}]
        assert site.sql("SELECT registration_source FROM oauth2_provider_application") == [
            "cimd" if document else "dcr"
        ]


def test_metadata_and_audience_behind_a_tls_proxy_and_a_script_prefix(sites, entry):
    proxied = {"SECURE_PROXY_SSL_HEADER": ["HTTP_SECURE", "yes"], "FORCE_SCRIPT_NAME": "/app"}
    with sites(MCP_TOOLS=AUTHENTICATORS, **proxied) as site:
        client = (
            site.serve(entry=entry).client(None).but(headers={"Secure": "yes", "Host": "localhost"})
        )
        issue = "from tests.oauth.conftest import issue; "
        issue += (
            "print(issue(Member.objects.first(), resource=['https://localhost/app/mcp']).token)"
        )
        token = site.manage("shell", "-c", issue).split()[-1]

        def get(path):
            return client.but(path=path).post(b"", method="GET").final

        for prefix in ("", "/app"):  # Some proxies strip it, and some do not.
            challenge = (
                client.but(path=f"{prefix}/mcp").send("tools/list").headers["WWW-Authenticate"]
            )
            assert '"https://localhost/app/.well-known/oauth-protected-resource/mcp"' in challenge
            for path in (
                f"{prefix}/.well-known/oauth-protected-resource/mcp",
                "/.well-known/oauth-protected-resource/app/mcp",
            ):
                assert get(path)["resource"] == "https://localhost/app/mcp"
                assert get(path)["authorization_servers"] == ["https://localhost/app"]
            caller = client.but(path=f"{prefix}/mcp/", token=token).text("describe_caller")
            assert json.loads(caller)["admin"] == "/app/admin/"
            assert (
                client.but(path=f"{prefix}/staff/mcp", token=token).send("tools/list").status == 401
            )
        server = get("/.well-known/oauth-authorization-server/app")
        assert (server["issuer"], server["token_endpoint"]) == (
            "https://localhost/app",
            "https://localhost/app/oauth/token/",
        )
