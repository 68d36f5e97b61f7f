"""Stands in for the vendors' sites, where Claude Code and Codex publish who they are."""

from oauth2_provider.cimd import SafeMetadataFetcher

from mcp_tools.oauth.registration import Fetcher

PUBLISHED = {
    "https://claude.ai/oauth/claude-code-client-metadata": "Claude Code",
    "https://chatgpt.com/oauth/codex/client.json": "Codex",
}


class Web(SafeMetadataFetcher):
    def fetch(self, client_id):
        document = {
            "client_id": client_id,
            "client_name": PUBLISHED[client_id],
            "redirect_uris": ["http://localhost/callback", "http://127.0.0.1/callback"],
            "grant_types": ["authorization_code", "refresh_token"],
            "token_endpoint_auth_method": "none",
        }
        return document, 300


class Documents(Fetcher, Web):
    pass
