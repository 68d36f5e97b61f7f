"""The toolkit's other views, where they need mending. The consent page has its own module."""

import json
from typing import Any
from urllib.parse import urlencode, urlsplit

from django.core.exceptions import ObjectDoesNotExist
from django.db.transaction import non_atomic_requests
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import NoReverseMatch, reverse
from django.utils.decorators import method_decorator
from oauth2_provider import views
from oauth2_provider.models import get_application_model
from oauth2_provider.settings import oauth2_settings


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
