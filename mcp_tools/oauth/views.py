"""The consent page and the toolkit's other views, with what an open MCP server needs on top."""

import json
from typing import Any
from urllib.parse import urlencode, urlsplit

from django import forms
from django.contrib.auth import logout
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ObjectDoesNotExist
from django.db.transaction import non_atomic_requests
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseRedirect,
    JsonResponse,
    QueryDict,
)
from django.shortcuts import get_object_or_404, render
from django.urls import NoReverseMatch, reverse
from django.utils.decorators import method_decorator
from django.utils.translation import gettext_lazy as _
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_deny
from oauth2_provider import views
from oauth2_provider.exceptions import FatalClientError, OAuthToolkitError
from oauth2_provider.forms import AllowForm
from oauth2_provider.models import get_application_model
from oauth2_provider.scopes import get_scopes_backend
from oauth2_provider.settings import oauth2_settings
from oauthlib.oauth2.rfc6749 import errors
from oauthlib.oauth2.rfc6749.errors import CustomOAuth2Error

from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE
from mcp_tools.declarations.registry import registry
from mcp_tools.oauth import grants, resources
from mcp_tools.oauth.browsers import csrf_protect_in_words, keep_opener
from mcp_tools.oauth.clients import (
    LOOPBACK_HOSTS,
    MCP_SCOPES,
    is_for_mcp_only,
    is_self_registered,
    is_well_formed,
    may_redirect,
    read_only,
)
from mcp_tools.text import readable_name

UNKNOWN_CLIENT = _(
    "This site does not know the application, or no longer does: registrations that go unused are "
    "removed. In the application, clear this server's saved sign-in, or remove the server and add "
    "it again. It will then register afresh."
)
UNUSABLE_DOCUMENT = _(
    "The application's description could not be fetched from its publisher, or asks for something "
    "that this site does not support. Try again in a few minutes. If that fails, tell its "
    "publisher."
)
DAMAGED_FORM = _("The form that was sent is incomplete, or one of its values is too long.")
NO_SIGN_UP = _("The application asked to create an account, which cannot be done from here.")

_BY_KIND = {
    errors.MissingClientIdError: _("The link that brought you here names no application."),
    errors.InvalidClientIdError: UNKNOWN_CLIENT,
    errors.MissingRedirectURIError: _("The application did not say where to send you back to."),
    errors.InvalidRedirectURIError: _(
        "The address that the application wants you sent back to is not a valid one."
    ),
    errors.MismatchingRedirectURIError: _(
        "The application wants you sent back to an address that it has not registered, or that "
        "this site does not allow. Remove the server from the application, and add it again."
    ),
}
_BY_CODE = {
    "access_denied": _("Access was not allowed."),
    "invalid_scope": _("The application asked for a kind of access that this site does not offer."),
    "invalid_target": _(
        "The application asked for access to an address that is not one of this site's MCP "
        "endpoints. Check the server's URL in the application."
    ),
    "login_required": _("The application asked not to show a sign-in page, and one is needed."),
    "unauthorized_client": _("The application is not allowed to sign in this way."),
    "unsupported_response_type": _(
        "The application signs in in a way that this site does not offer."
    ),
}
_OTHERWISE = _("The application's request is incomplete or malformed.")


def for_code(code: str, detail: str = "") -> dict[str, Any]:
    """The template's `error`. The detail is the protocol's own wording, for a developer."""
    return {"error": code, "description": _BY_CODE.get(code, _OTHERWISE), "detail": detail}


def for_error(error: Any, client_id: str) -> dict[str, Any]:
    if isinstance(error, errors.InvalidClientIdError) and client_id.startswith("https://"):
        return {"error": error.error, "description": UNUSABLE_DOCUMENT}
    if type(error) in _BY_KIND:
        return {"error": error.error, "description": _BY_KIND[type(error)]}
    return for_code(error.error, error.description)


class ConsentForm(AllowForm):  # type: ignore[misc]
    # Optional, because a project's own template may not offer the choice.
    access = forms.ChoiceField(choices=[("read", "read"), ("write", "write")], required=False)
    # The toolkit's form lacks the limits of its columns, and would trim the client's state.
    code_challenge = forms.CharField(max_length=128, required=False, widget=forms.HiddenInput)
    nonce = forms.CharField(max_length=255, required=False, widget=forms.HiddenInput)
    state = forms.CharField(strip=False, required=False, widget=forms.HiddenInput)

    def clean(self) -> None:
        if self.cleaned_data.get("access") == "read":
            self.cleaned_data["scope"] = read_only(self.cleaned_data.get("scope", ""))


@method_decorator(
    [login_not_required, non_atomic_requests, keep_opener, xframe_options_deny, never_cache],
    "dispatch",
)
@method_decorator(csrf_protect_in_words, "dispatch")
class ConsentView(views.AuthorizationView):  # type: ignore[misc]
    template_name = "mcp_tools/consent.html"
    form_class = ConsentForm

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        request.GET = request.GET.copy()
        # Or a client could skip this page, and get a token for a resource that the user never saw.
        request.GET.pop("approval_prompt", None)
        # oauthlib parses the query again, and crashes on a stray "%" that Django accepts.
        request.META["QUERY_STRING"] = request.GET.urlencode()
        return super().dispatch(request, *args, **kwargs)

    def post(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if "switch_account" in request.POST and "client_id" not in request.POST:
            return self._switch_account(request)
        return super().post(request, *args, **kwargs)

    def validate_authorization_request(self, request: Any) -> Any:
        scopes, credentials = super().validate_authorization_request(request)
        urls = self._audience(request.GET.getlist("resource"), scopes, credentials)
        request.GET.pop("resource", None)
        if urls:
            request.GET.setlist("resource", urls)
        if not any(resources.is_endpoint(request, url) for url in urls):
            # They would open nothing, so the user is not asked for them.
            scopes = [scope for scope in scopes if scope not in MCP_SCOPES]
        return scopes, credentials

    def form_valid(self, form: Any) -> Any:
        sent = form.cleaned_data
        try:  # The hidden fields are as easy to change as the query was.
            urls = self._audience(sent["resource"].split(), sent["scope"].split(), sent)
            sent["resource"] = " ".join(urls)
            return super().form_valid(form)
        except OAuthToolkitError as error:
            return self.error_response(error, self._client())
        except ObjectDoesNotExist:  # The client was removed while the page was open.
            return self._stop({"description": UNKNOWN_CLIENT})

    def form_invalid(self, form: Any) -> Any:
        return self._stop({"description": DAMAGED_FORM})

    def create_authorization_response(
        self, request: Any, scopes: str, credentials: dict[str, Any], allow: bool
    ) -> Any:
        # With none here, the toolkit would store whatever the query string has.
        credentials = {"resource": [], **credentials}
        response = super().create_authorization_response(request, scopes, credentials, allow)
        if allow and request.POST.get("access") == "read":
            grants.make_read_only(request.user.pk, self._client().pk)
        return response

    def handle_prompt_create(self) -> Any:
        if oauth2_settings.OIDC_RP_INITIATED_REGISTRATION_ENABLED:
            return super().handle_prompt_create()
        return self._stop({"description": NO_SIGN_UP})

    def error_response(self, error: Any, application: Any, **kwargs: Any) -> Any:
        # The toolkit offers the redirect URI as it was sent, whether or not it is the client's.
        cause = error.oauthlib_error
        if isinstance(error, FatalClientError) or not self._may_return_to(cause.redirect_uri):
            return self._stop(for_error(cause, self._client_id()))
        return super().error_response(error, application or self._client(), **kwargs)

    def get_context_data(self, **context: Any) -> Any:
        target, application = urlsplit(context["redirect_uri"]), context["application"]
        has_document = application.registration_source == application.RegistrationSource.CIMD
        described = get_scopes_backend().get_all_scopes()
        can_choose = WRITE_SCOPE in context["scopes"]
        fixed = [scope for scope in context["scopes"] if not (can_choose and scope in MCP_SCOPES)]
        return super().get_context_data(
            site_name=registry.name,
            client_name=readable_name(application.name),
            return_host=target.netloc if target.scheme == "https" else "",
            returns_locally=target.hostname in LOOPBACK_HOSTS or "http" not in target.scheme,
            publisher=urlsplit(application.client_id).hostname if has_document else "",
            unverified=is_self_registered(application),
            resources=context.get("resource", "").split(),
            can_choose=can_choose,
            writes_already=bool(grants.able_to_write(self.request.user.pk, application.pk)),
            read_description=described.get(READ_SCOPE),
            write_description=described.get(WRITE_SCOPE),
            fixed_descriptions=[described[scope] for scope in fixed],
            **context,
        )

    def redirect(self, redirect_to: str, application: Any) -> HttpResponse:
        query = urlsplit(redirect_to).query
        returned = QueryDict(query)
        if oauth2_settings.COMPLIANT_BCP_RFC9700_AUTHZ_RESPONSE_ISS and "iss" not in returned:
            # RFC 9207 wants it on a refusal too, and the toolkit adds it only to a success.
            issuer = oauth2_settings.oauth2_authorization_server_issuer(self.request)
            redirect_to += ("&" if query else "?") + urlencode({"iss": issuer})
        response: HttpResponse = super().redirect(redirect_to, application)
        if self.request.method != "POST":
            if self._is_strangers_site(redirect_to):
                # Anyone can register, so an automatic return would be an open redirect.
                detail = returned.get("error_description", "")
                error = for_code(returned.get("error", ""), detail)
                return self._stop(error, url=response["Location"])
        elif self.request.headers.get("Sec-Fetch-Mode") == "navigate":
            # Browsers hold a form's redirect to the CSP's form-action, but not a page's refresh.
            return render(self.request, "mcp_tools/returning.html", {"url": response["Location"]})
        return response

    def _audience(self, asked: list[str], scopes: list[str], sent: dict[str, Any]) -> list[str]:
        """The resources that the token will be for. Clients on 2025-03-26 name none."""
        urls = list(dict.fromkeys(url.strip() for url in asked if url.strip()))
        if is_for_mcp_only(scopes):
            urls = urls or resources.all_endpoints(self.request)
            is_valid = bool(urls) and all(resources.is_endpoint(self.request, url) for url in urls)
        else:  # A client that staff made for the site's other APIs too.
            is_valid = all(map(is_well_formed, urls))
            if not (urls or MCP_SCOPES.isdisjoint(scopes)):
                urls = resources.all_endpoints(self.request)
            if urls and all(resources.is_endpoint(self.request, url) for url in urls):
                urls.append(resources.whole_site(self.request))  # Where its other scopes are used.
        if not is_valid:
            description = "The resource must be the URL of one of this site's MCP endpoints."
            error = CustomOAuth2Error("invalid_target", description, state=sent.get("state"))
            raise OAuthToolkitError(error, sent["redirect_uri"])
        return urls

    def _switch_account(self, request: Any) -> Any:
        logout(request)
        return self.handle_no_permission()

    def _stop(self, error: dict[str, Any], url: str = "") -> HttpResponse:
        context = {"error": {"error": "invalid_request", **error}, "url": url, "view": self}
        return render(self.request, self.template_name, context, status=400)

    def _may_return_to(self, uri: str | None) -> bool:
        client = self._client()
        return bool(
            client and uri and may_redirect(client, uri) and client.redirect_uri_allowed(uri)
        )

    def _is_strangers_site(self, url: str) -> bool:
        client = self._client()
        return urlsplit(url).scheme == "https" and bool(client) and is_self_registered(client)

    def _client(self) -> Any:
        if not self._client_id().isprintable():
            return None
        return get_application_model().objects.filter(client_id=self._client_id()).first()

    def _client_id(self) -> str:
        sent = self.request.POST if self.request.method == "POST" else self.request.GET
        return str(sent.get("client_id", ""))


class ServerMetadataView(views.OAuthServerMetadataView):  # type: ignore[misc]
    """Names the same issuer as `iss` does, and answers for no other."""

    def get(self, request: HttpRequest, issuer_path: str = "") -> HttpResponse:
        issuer = oauth2_settings.oauth2_authorization_server_issuer(request)
        if issuer_path and issuer_path.strip("/") != urlsplit(issuer).path.strip("/"):
            raise Http404("No authorization server has this path.")
        response: HttpResponse = super().get(request)
        response.content = json.dumps({**json.loads(response.content), "issuer": issuer})
        return response


# A transaction around the whole request could not queue for SQLite's write lock.
@method_decorator(non_atomic_requests, "dispatch")
class TokenView(views.TokenView):  # type: ignore[misc]
    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            response = super().post(request, *args, **kwargs)
        except ObjectDoesNotExist:  # It was used or withdrawn between two of the toolkit's reads.
            return JsonResponse({"error": "invalid_grant"}, status=400)
        # The toolkit labels some refusals as HTML, though they are JSON and quote the request.
        response["Content-Type"] = "application/json"
        return response


@method_decorator(non_atomic_requests, "dispatch")
class RevokeTokenView(views.RevokeTokenView):  # type: ignore[misc]
    pass


def application_detail(request: HttpRequest, pk: str) -> HttpResponse:
    """Where "View on site" leads from a client's admin page: to those who have connected it."""
    if not request.user.has_perm("mcp_tools.view_accesstoken"):
        raise Http404("Only staff who may view tokens can see who connected a client.")
    try:
        url = reverse("admin:mcp_tools_connectedapp_changelist")
        application = get_object_or_404(get_application_model(), pk=pk)
    except (NoReverseMatch, ValueError):
        raise Http404("The admin has no page for this client.") from None
    return HttpResponseRedirect(f"{url}?{urlencode({'q': application.client_id})}")
