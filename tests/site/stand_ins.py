"""What a real project would have around the app: middleware and an identity provider."""

import threading

from django.core import signing
from django.http import HttpResponseForbidden, HttpResponseRedirect, HttpResponseServerError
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


def guard(get_response):
    def middleware(request):
        from tests.site.desk.tools import is_open

        order, _, gate = request.headers.get("Guard", "").partition(" ")
        if order == "refuse" or (order == "until" and is_open(gate)):
            return HttpResponseForbidden("Not from here.")
        if order == "redirect":
            (response := HttpResponseRedirect("/sign-in/")).set_cookie("next", "mcp")
            return response
        if order == "reroute":
            request.urlconf = "tests.site.other_urls"
        response = get_response(request)
        return HttpResponseServerError() if order == "fail" else response

    return middleware


def second_guard(get_response):
    return lambda request: (
        HttpResponseForbidden() if "Second-Guard" in request.headers else get_response(request)
    )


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
