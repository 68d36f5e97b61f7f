"""The toolkit's metadata and consent views, with what an open MCP server needs on top."""

import json
from typing import Any
from urllib.parse import urlencode, urlsplit

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ObjectDoesNotExist
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.utils.decorators import method_decorator
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_deny
from oauth2_provider import views
from oauth2_provider.exceptions import FatalClientError
from oauth2_provider.models import get_application_model
from oauth2_provider.settings import oauth2_settings

from mcp_tools.declarations.registry import registry
from mcp_tools.oauth.popups import keep_opener
from mcp_tools.oauth.validators import LOOPBACK_HOSTS, is_safe_redirect, is_self_registered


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

    def form_valid(self, form: Any) -> Any:
        try:
            return super().form_valid(form)
        except ObjectDoesNotExist:  # The client was removed while the page was open.
            return self.form_invalid(form)

    def form_invalid(self, form: Any) -> Any:
        return self.render_to_response({"error": {"error": "invalid_request"}}, status=400)

    def error_response(self, error: Any, application: Any, **kwargs: Any) -> Any:
        # The toolkit offers the redirect URI as it was sent, whether or not it is the client's.
        cause = error.oauthlib_error
        if isinstance(error, FatalClientError) or not self._may_return_to(cause.redirect_uri):
            return self.render_to_response({"error": cause}, status=400)
        return super().error_response(error, application, **kwargs)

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
        if self.request.method == "GET" and self._is_strangers_site(redirect_to):
            # Anyone can register, so an automatic return would be an open redirect.
            error = {"error": QueryDict(query).get("error")}
            return render(
                self.request,
                self.template_name,
                {"error": error, "url": response["Location"]},
                status=400,
            )
        if (
            self.request.method == "POST"
            and self.request.headers.get("Sec-Fetch-Mode") == "navigate"
        ):
            # Browsers hold a form's redirect to the CSP's form-action, but not a page's refresh.
            return render(self.request, "mcp_tools/returning.html", {"url": response["Location"]})
        return response

    def _may_return_to(self, uri: str | None) -> bool:
        client = self._client()
        if not (client and uri and client.redirect_uri_allowed(uri)):
            return False
        return is_safe_redirect(uri) or not is_self_registered(client)

    def _is_strangers_site(self, url: str) -> bool:
        client = self._client()
        return urlsplit(url).scheme == "https" and bool(client) and is_self_registered(client)

    def _client(self) -> Any:
        sent = self.request.POST if self.request.method == "POST" else self.request.GET
        client_id = sent.get("client_id", "")
        if not client_id.isprintable():
            return None
        return get_application_model().objects.filter(client_id=client_id).first()
