"""Dynamic client registration: the toolkit's views, throttled, and with their input checked."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import JsonResponse
from oauth2_provider import views
from pydantic import BaseModel, Field, ValidationError

from mcp_tools.calls.limits import Limited
from mcp_tools.declarations.arguments import problems_of
from mcp_tools.oauth.validators import GRANT_TYPES, is_safe_redirect, throttle_registration


class RegistrationView(views.DynamicClientRegistrationView):  # type: ignore[misc]
    def post(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().post, request, *args, **kwargs)


class ManagementView(views.DynamicClientRegistrationManagementView):  # type: ignore[misc]
    def put(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().put, request, *args, **kwargs)


class _Registration(BaseModel, extra="allow"):
    client_name: str = Field("", pattern=r"^[^\p{Cc}\p{Cf}]*$")
    redirect_uris: list[str] = Field(min_length=1, max_length=20)
    grant_types: list[str] = GRANT_TYPES


def _checked(view: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        throttle_registration(request)
        client = _Registration.model_validate_json(request.body)
        if "authorization_code" not in client.grant_types:
            return _refusal("invalid_client_metadata", "Use the authorization_code grant.")
        if not all(uri.isprintable() and is_safe_redirect(uri) for uri in client.redirect_uris):
            return _refusal("invalid_redirect_uri", "Use https, or http on a loopback address.")
    except Limited as error:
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
    return view(request, *args, **kwargs)


def _refusal(error: str, description: str, status: int = 400) -> JsonResponse:
    return JsonResponse({"error": error, "error_description": description}, status=status)
