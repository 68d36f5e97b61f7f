"""How a client becomes known: by dynamic registration, or by a metadata document."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import JsonResponse
from oauth2_provider import views
from oauth2_provider.cimd import SafeMetadataFetcher
from oauth2_provider.models import get_application_model
from oauth2_provider.settings import oauth2_settings
from pydantic import BaseModel, Field, ValidationError

from mcp_tools.calls.callers import client_key
from mcp_tools.calls.limits import Limited
from mcp_tools.database.rows import primary
from mcp_tools.models.tokens import withdrawn
from mcp_tools.oauth import clients
from mcp_tools.protocol.errors import Unavailable
from mcp_tools.schemas.errors import problems_of
from mcp_tools.text import is_unfit_for_name, readable_name

METHODS = ["none", "client_secret_basic", "client_secret_post"]


class RegistrationView(views.DynamicClientRegistrationView):  # type: ignore[misc]
    def post(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().post, request, *args, **kwargs)


class ManagementView(views.DynamicClientRegistrationManagementView):  # type: ignore[misc]
    def put(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().put, request, *args, **kwargs)

    def delete(self, request: Any, client_id: str, *args: Any, **kwargs: Any) -> Any:
        model = get_application_model()
        client = client_id.isprintable() and primary(model).filter(client_id=client_id).first()
        response = super().delete(request, client_id, *args, **kwargs)
        if client and response.status_code == 204:
            withdrawn.send(model, key=client_key(client.pk), user_id=None)
        return response


class _Registration(BaseModel, extra="allow"):
    client_name: str | None = None
    redirect_uris: list[str] = Field(min_length=1, max_length=20)
    grant_types: list[str] | None = None
    token_endpoint_auth_method: str | None = None


class _Refused(ValueError):
    def __init__(self, description: str, error: str = "invalid_client_metadata") -> None:
        super().__init__(description)
        self.error = error


def _checked(view: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        clients.throttle_registration(request)
        client = _supported(_Registration.model_validate_json(request.body))
    except (Limited, Unavailable) as error:
        status = 429 if isinstance(error, Limited) else 503
        response = _refusal("temporarily_unavailable", str(error), status)
        response["Retry-After"] = error.retry_after
        return response
    except ValidationError as error:
        return _refusal("invalid_client_metadata", "; ".join(problems_of(error)))
    except _Refused as error:
        return _refusal(error.error, str(error))
    except RequestDataTooBig as error:
        return _refusal("invalid_client_metadata", str(error))
    request._body = client.model_dump_json(exclude_none=True).encode()
    response = view(request, *args, **kwargs)
    if response.status_code < 300:
        response.content = json.dumps(_completed(json.loads(response.content), client))
    return response


def _supported(client: _Registration) -> _Registration:
    if client.grant_types is not None and "authorization_code" not in client.grant_types:
        raise _Refused("Use the authorization_code grant.")
    name = (client.client_name or "").strip()
    if unfit := next(filter(is_unfit_for_name, name), None):
        raise _Refused(
            f"client_name has the control character U+{ord(unfit):04X}. Send one line of text."
        )
    if len(name) > (limit := clients.longest_name()):
        raise _Refused(f"client_name has {len(name)} characters. Send at most {limit}.")
    uris = [uri for uri in client.redirect_uris if clients.is_usable_redirect(uri)]
    if not uris:
        schemes = [each for each in oauth2_settings.ALLOWED_REDIRECT_URI_SCHEMES if each != "http"]
        raise _Refused(
            "No redirect URI can be used. Give a whole URI with no fragment, using http on a "
            f"loopback address or one of these schemes: {', '.join(schemes)}.",
            "invalid_redirect_uri",
        )
    supported = {
        "client_name": readable_name(name),
        "redirect_uris": uris,
        "grant_types": clients.GRANT_TYPES,
        "token_endpoint_auth_method": clients.shared_method(client.model_dump(), METHODS),
    }
    return client.model_copy(update=supported)


def _completed(reply: dict[str, Any], client: _Registration) -> dict[str, Any]:
    # The toolkit takes a secret in either place, and always answers "client_secret_basic".
    if client.token_endpoint_auth_method:
        reply["token_endpoint_auth_method"] = client.token_endpoint_auth_method
    if "client_secret" in reply:
        reply["client_secret_expires_at"] = 0  # RFC 7591 requires it. 0 means never.
    return reply


def _refusal(error: str, description: str, status: int = 400) -> JsonResponse:
    return JsonResponse({"error": error, "error_description": description}, status=status)


class Throttle:
    """The toolkit asks this before it fetches a document that it has not seen."""

    def has_permission(self, request: Any, client_id: str) -> bool:
        # This is oauthlib's request, whose headers are Django's META.
        sender = SimpleNamespace(META=request.headers, headers=request.headers)
        try:
            clients.throttle_registration(sender)
        except (Limited, Unavailable):
            return False
        return True


class Fetcher(SafeMetadataFetcher):  # type: ignore[misc]
    """Leaves out what we do not support. The toolkit refuses a value of the wrong type."""

    def fetch(self, client_id: str) -> tuple[dict[str, Any], int]:
        fetched, max_age = super().fetch(client_id)
        document = {name: value for name, value in fetched.items() if value is not None}
        if method := clients.shared_method(document, ["none"]):
            document["token_endpoint_auth_method"] = method
        grants = document.get("grant_types")
        if isinstance(grants, list) and "authorization_code" in grants:
            document["grant_types"] = clients.GRANT_TYPES
        if isinstance(uris := document.get("redirect_uris"), list):
            document["redirect_uris"] = [uri for uri in uris if clients.is_usable_redirect(uri)]
        if isinstance(name := document.get("client_name"), str):
            document["client_name"] = _mended(name)
        return document, max_age


def _mended(name: str) -> str:
    """A bad name is repaired, not refused: the user who is signing in could not correct it."""
    name = "".join(
        "\N{REPLACEMENT CHARACTER}" if is_unfit_for_name(each) else each
        for each in readable_name(name)
    )
    limit = clients.longest_name()
    return name if len(name) <= limit else f"{name[: limit - 1]}…"
