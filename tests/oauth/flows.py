"""A client's side of signing in, for a test that has Django's test client as the browser."""

from dataclasses import dataclass

from django.test import Client

from tests.oauth.test_sign_in import CALLBACK, VERIFIER, authorize, decide, register
from tests.support.http import InProcess


@dataclass
class Agent:
    """An OAuth client, and the browser of the user who connects it."""

    client_id: str
    browser: Client

    @classmethod
    def of(cls, user, client_id=None, **metadata):
        client_id = client_id or register(Client(), **metadata).json()["client_id"]
        browser = Client()
        browser.force_login(user)
        return cls(client_id, browser)

    def ask(self, **query):
        return authorize(self.browser, self.client_id, **{"scope": "mcp:read mcp:write", **query})

    def code(self, access="", **query):
        return decide(self.browser, self.ask(**query), allow="true", access=access)["code"]

    def redeem(self, code, **more):
        sent = {"code": code, "redirect_uri": CALLBACK, "code_verifier": VERIFIER, **more}
        return self._token(grant_type="authorization_code", **sent)

    def sign_in(self, access="", **query):
        return self.redeem(self.code(access, **query))

    def refresh(self, tokens, **more):
        sent = {"refresh_token": tokens["refresh_token"], **more}
        return self._token(grant_type="refresh_token", **sent)

    def _token(self, **form):
        return Client().post("/oauth/token/", {"client_id": self.client_id, **form}).json()


def holding(tokens, path="/mcp"):
    return InProcess(token=tokens["access_token"], path=path)


def works(tokens, path="/mcp"):
    return holding(tokens, path).send("tools/list").status == 200
