"""The toolkit's views, with what an open MCP server needs on top."""

import json
from typing import Any
from urllib.parse import urlencode, urlsplit

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import RequestDataTooBig
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse, QueryDict
from django.shortcuts import render
from django.utils.decorators import method_decorator
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_deny
from oauth2_provider import views
from oauth2_provider.settings import oauth2_settings
from pydantic import BaseModel, Field, ValidationError

from mcp_tools.conf import get_settings
from mcp_tools.declarations.arguments import problems_of
from mcp_tools.declarations.registry import registry
from mcp_tools.oauth.popups import keep_opener
from mcp_tools.oauth.validators import (
    GRANT_TYPES,
    LOOPBACK_HOSTS,
    is_safe_redirect,
    is_self_registered,
)
from mcp_tools.server import limits
from mcp_tools.server.callers import address_of


class ServerMetadataView(views.OAuthServerMetadataView):  # type: ignore[misc]
    """Names the same issuer as `iss` does, and answers for no other."""

    def get(self, request: HttpRequest, issuer_path: str = "") -> HttpResponse:
        issuer = oauth2_settings.oauth2_authorization_server_issuer(request)
        if issuer_path and issuer_path.strip("/") != urlsplit(issuer).path.strip("/"):
            raise Http404("No authorization server has this path.")
        response: HttpResponse = super().get(request)
        response.content = json.dumps({**json.loads(response.content), "issuer": issuer})
        return response


@method_decorator([login_not_required, keep_opener, xframe_options_deny, never_cache], "dispatch")
class ConsentView(views.AuthorizationView):  # type: ignore[misc]
    template_name = "mcp_tools/consent.html"

    def get(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        # Or a client could skip this page, and get a token for a resource that the user never saw.
        request.GET = request.GET.copy()
        request.GET.pop("approval_prompt", None)
        return super().get(request, *args, **kwargs)

    def form_invalid(self, form: Any) -> Any:
        return self.render_to_response({"error": {"error": "invalid_request"}}, status=400)

    def get_context_data(self, **context: Any) -> Any:
        target, application = urlsplit(context["redirect_uri"]), context["application"]
        has_document = application.registration_source == application.RegistrationSource.CIMD
        return super().get_context_data(
            site_name=registry.name,
            return_host=target.netloc if target.scheme == "https" else "",
            returns_locally=target.hostname in LOOPBACK_HOSTS or "http" not in target.scheme,
            publisher=urlsplit(application.client_id).hostname if has_document else "",
            unverified=is_self_registered(application),
            **context,
        )

    def redirect(self, redirect_to: str, application: Any) -> HttpResponse:
        query = urlsplit(redirect_to).query
        if oauth2_settings.COMPLIANT_BCP_RFC9700_AUTHZ_RESPONSE_ISS and "iss" not in QueryDict(
            query
        ):
            # RFC 9207 wants it on a refusal too, and the toolkit adds it only to a success.
            issuer = oauth2_settings.oauth2_authorization_server_issuer(self.request)
            redirect_to += ("&" if query else "?") + urlencode({"iss": issuer})
        response: HttpResponse = super().redirect(redirect_to, application)
        if (
            self.request.method == "POST"
            and self.request.headers.get("Sec-Fetch-Mode") == "navigate"
        ):
            # Browsers hold a form's redirect to the CSP's form-action, but not a page's refresh.
            return render(self.request, "mcp_tools/returning.html", {"url": response["Location"]})
        return response


class _Registration(BaseModel, extra="allow"):
    client_name: str = Field("", pattern=r"^[^\p{Cc}\p{Cf}]*$")
    redirect_uris: list[str] = Field(min_length=1, max_length=20)
    grant_types: list[str] = GRANT_TYPES


class RegistrationView(views.DynamicClientRegistrationView):  # type: ignore[misc]
    def post(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if rate := get_settings().OAUTH_REGISTRATION_THROTTLE:
                limits.throttle(rate, address_of(request), "client registration")
            client = _Registration.model_validate_json(request.body)
            if "authorization_code" not in client.grant_types:
                return _refusal("invalid_client_metadata", "Use the authorization_code grant.")
            if not all(uri.isprintable() and is_safe_redirect(uri) for uri in client.redirect_uris):
                return _refusal("invalid_redirect_uri", "Use https, or http on a loopback address.")
        except limits.Limited as error:
            response = _refusal("temporarily_unavailable", str(error), status=429)
            response["Retry-After"] = error.retry_after
            return response
        except ValidationError as error:
            return _refusal("invalid_client_metadata", "; ".join(problems_of(error)))
        except (RequestDataTooBig, ValueError) as error:
            return _refusal("invalid_client_metadata", str(error))
        # Some clients list further grants, which RFC 7591 lets us drop and the toolkit refuses.
        client.grant_types = GRANT_TYPES
        request._body = client.model_dump_json(exclude_none=True).encode()
        return super().post(request, *args, **kwargs)


def _refusal(error: str, description: str, status: int = 400) -> JsonResponse:
    return JsonResponse({"error": error, "error_description": description}, status=status)
