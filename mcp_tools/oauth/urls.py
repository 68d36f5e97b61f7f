"""include() this at the root of the site: the metadata, and the toolkit if it is installed."""

from django.apps import apps
from django.urls import URLPattern, URLResolver, include, path, re_path

from mcp_tools import tenants
from mcp_tools.conf import METADATA_URL_NAME
from mcp_tools.oauth.browsers import for_allowed_origins
from mcp_tools.oauth.resources import resource_metadata

__all__ = ["urlpatterns", "with_toolkit_urls"]

_resource_patterns: list[URLPattern | URLResolver] = [
    re_path(
        r"^\.well-known/oauth-protected-resource/(?P<path>.*)$",
        resource_metadata,
        name=METADATA_URL_NAME,
    ),
    path(".well-known/oauth-protected-resource", resource_metadata),
]
urlpatterns = list(_resource_patterns)

if apps.is_installed("oauth2_provider"):
    from mcp_tools.oauth import registration, views

    metadata = for_allowed_origins(views.ServerMetadataView.as_view())
    register = for_allowed_origins(tenants.guarded(registration.RegistrationView.as_view()))
    token = for_allowed_origins(tenants.guarded(views.TokenView.as_view()))
    authorize = tenants.guarded(views.ConsentView.as_view())
    management = registration.ManagementView.as_view()
    # The toolkit finds its own views by these names, in this namespace.
    patterns = [
        path(".well-known/oauth-authorization-server", metadata, name="oauth-server-metadata"),
        path(".well-known/oauth-authorization-server/<path:issuer_path>", metadata),
        path("oauth/authorize/", authorize, name="authorize"),
        path("oauth/token/", token, name="token"),
        path("oauth/revoke/", views.RevokeTokenView.as_view(), name="revoke-token"),
        path("oauth/register/", register, name="dcr-register"),
        path("oauth/register/<str:client_id>/", management, name="dcr-register-management"),
        path("oauth/applications/<slug:pk>/", views.application_detail, name="detail"),
    ]
    urlpatterns.append(path("", include((patterns, "oauth2_provider"))))


def with_toolkit_urls(prefix: str) -> list[URLPattern | URLResolver]:
    """These URLs, and the toolkit's under `prefix`, for a site whose clients already use those.

    They share one namespace. Where we have a view of our own, it serves the toolkit's URL too.
    """
    from oauth2_provider.urls import urlpatterns as toolkit

    # The toolkit's pages for managing applications need their own "detail".
    ours = {each.name: each.callback for each in patterns if each.name != "detail"}
    # Those are left unnamed, so that the metadata goes on giving our URLs.
    kept = [
        URLPattern(each.pattern, ours[each.name]) if each.name in ours else each for each in toolkit
    ]
    both = [*patterns, path(prefix, include(kept))]
    return [*_resource_patterns, path("", include((both, "oauth2_provider")))]
