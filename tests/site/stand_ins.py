"""What a real project would have around the app: middleware and an identity provider."""

import threading

from django.core import signing
from django.utils.deprecation import MiddlewareMixin
from oauth2_provider.cimd import SafeMetadataFetcher
from rest_framework.authentication import BaseAuthentication

from mcp_tools.oauth.registration import Fetcher

current = threading.local()


def sync_tenant(get_response):
    def middleware(request):
        current.tenant = request.headers.get("Tenant")
        try:
            return get_response(request)
        finally:
            current.tenant = None

    return middleware


class HookTenant(MiddlewareMixin):
    def process_request(self, request):
        current.tenant = request.headers.get("Tenant")

    def process_response(self, request, response):
        current.tenant = None
        return response


class StrictPolicy(MiddlewareMixin):
    def process_response(self, request, response):
        response["Content-Security-Policy"] = "default-src 'self'; form-action 'self'"
        return response


class Web(SafeMetadataFetcher):
    """Stands in for the web when the toolkit fetches a Client ID Metadata Document."""

    def fetch(self, client_id):
        document = {
            "client_id": client_id,
            "client_name": "Documented client",
            "redirect_uris": ["http://localhost/callback"],
            "grant_types": ["authorization_code", "refresh_token", "urn:example:device"],
        }
        return document, 300


class Documents(Fetcher, Web):
    pass


class ClaimsAuthentication(BaseAuthentication):
    """Like a JWT authenticator: request.auth is the token's claims."""

    def authenticate(self, request):
        from tests.site.desk.models import Member

        try:
            claims = signing.loads(request.headers.get("Authorization", "").removeprefix("Bearer "))
        except signing.BadSignature:
            return None
        return Member.objects.get(email=claims["sub"]), claims
