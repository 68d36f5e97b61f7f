"""Checks on the OAuth set-up. They read the toolkit's settings without importing it."""

from typing import Any
from urllib.parse import urlsplit

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.shortcuts import resolve_url
from django.template import TemplateDoesNotExist
from django.template.loader import get_template
from django.urls import NoReverseMatch, Resolver404, get_script_prefix, resolve, reverse
from django.utils.module_loading import import_string

from mcp_tools.conf import (
    METADATA_URL_NAME,
    OAUTH_AUTHENTICATION,
    READ_SCOPE,
    WRITE_SCOPE,
    get_settings,
)
from mcp_tools.http.routes import all_views
from mcp_tools.oauth import TOOLKIT_SETTINGS

_MERGE = "Start from mcp_tools.oauth.TOOLKIT_SETTINGS: OAUTH2_PROVIDER = {**TOOLKIT_SETTINGS}."
_ON_BY_DEFAULT = ["PKCE_REQUIRED", "ROTATE_REFRESH_TOKEN"]
_REPLACED = {
    "oauth2_provider.views.base.AuthorizationView",
    "oauth2_provider.views.dynamic_client_registration.DynamicClientRegistrationView",
}


def _uses_toolkit() -> bool:
    return OAUTH_AUTHENTICATION in get_settings().AUTHENTICATION_CLASSES


def _toolkit_settings() -> dict[str, Any]:
    return getattr(settings, "OAUTH2_PROVIDER", {})


def check_setup(**kwargs: Any) -> list[CheckMessage]:
    if not get_settings().uses_oauth:
        return []
    if _uses_toolkit() and not apps.is_installed("oauth2_provider"):
        hint = "Install the oauth extra, and add 'oauth2_provider' to INSTALLED_APPS."
        return [Error("OAuthAuthentication needs the toolkit.", hint, id="mcp_tools.E006")]
    problems: list[CheckMessage] = []
    try:
        reverse(METADATA_URL_NAME, args=["mcp"])
    except NoReverseMatch:
        hint = "Add path('', include('mcp_tools.oauth.urls')) to urlpatterns."
        problems.append(Error("Clients cannot discover how to sign in.", hint, id="mcp_tools.E007"))
    if not _uses_toolkit():
        return problems
    routed = {getattr(view, "view_class", type(view)) for view, _ in all_views()}
    if any(f"{kind.__module__}.{kind.__name__}" in _REPLACED for kind in routed):
        problems.append(
            Warning(
                "The toolkit's own consent or registration view is routed, without our limits.",
                "Include mcp_tools.oauth.urls instead of oauth2_provider.urls. To keep the "
                "toolkit's URLs, replace both with mcp_tools.oauth.urls.with_toolkit_urls(prefix).",
                id="mcp_tools.W023",
            )
        )
    toolkit = _toolkit_settings()
    has_scopes = {READ_SCOPE, WRITE_SCOPE} <= toolkit.get("SCOPES", {}).keys()
    if not has_scopes and "SCOPES_BACKEND_CLASS" not in toolkit:
        message = f"The toolkit lacks the scopes {READ_SCOPE} and {WRITE_SCOPE}."
        problems.append(Error(message, _MERGE, id="mcp_tools.E008"))
    return problems


def check_browser_policies(**kwargs: Any) -> list[CheckMessage]:
    if not _uses_toolkit():
        return []
    try:
        url = urlsplit(resolve_url(settings.LOGIN_URL))
        if url.netloc:  # Another site's page, whose headers are its own affair.
            return []
        view = resolve("/" + url.path.removeprefix(get_script_prefix()).lstrip("/")).func
    except (NoReverseMatch, Resolver404):
        hint = "Route a login view, and name it in LOGIN_URL."
        return [Warning("OAuth sends users to LOGIN_URL, a 404.", hint, id="mcp_tools.W020")]
    problems: list[CheckMessage] = []
    if _uses("LoginRequiredMiddleware") and getattr(view, "login_required", True):
        hint = "Decorate the view at LOGIN_URL with login_not_required."
        problems.append(Warning("The login page itself needs a login.", hint, id="mcp_tools.W021"))
    if not _has_template(view):
        hint = "Write it, or use LoginView.as_view(template_name='mcp_tools/login.html')."
        problems.append(Warning("The login page has no template.", hint, id="mcp_tools.W024"))
    isolates = settings.SECURE_CROSS_ORIGIN_OPENER_POLICY not in (None, "unsafe-none")
    if _uses("SecurityMiddleware") and isolates and not getattr(view, "keeps_opener", False):
        problems.append(
            Warning(
                "The login page's Cross-Origin-Opener-Policy breaks sign-in from a popup.",
                "Wrap the view at LOGIN_URL, or its include(), in mcp_tools.oauth.keep_opener, or "
                "set SECURE_CROSS_ORIGIN_OPENER_POLICY to None.",
                id="mcp_tools.W022",
            )
        )
    return problems


def check_toolkit_settings(**kwargs: Any) -> list[CheckMessage]:
    if not (_uses_toolkit() and apps.is_installed("oauth2_provider")):
        return []
    toolkit: dict[str, Any] = dict.fromkeys(_ON_BY_DEFAULT, True) | _toolkit_settings()
    compliance = [name for name in TOOLKIT_SETTINGS if name.startswith("COMPLIANT_")]
    required = [*_ON_BY_DEFAULT, *compliance, "REFRESH_TOKEN_REUSE_PROTECTION"]
    unsafe = [name for name in required if not toolkit.get(name)]
    if toolkit.get("ALLOW_URI_WILDCARDS"):
        unsafe.append("ALLOW_URI_WILDCARDS")
    name, ours = "OAUTH2_VALIDATOR_CLASS", str(TOOLKIT_SETTINGS["OAUTH2_VALIDATOR_CLASS"])
    if not (name in toolkit and issubclass(import_string(toolkit[name]), import_string(ours))):
        unsafe.append(name)
    if not unsafe:
        return []
    message = f"These OAUTH2_PROVIDER settings are unsafe for MCP: {', '.join(unsafe)}."
    return [Warning(message, _MERGE, id="mcp_tools.W013")]


def _has_template(view: Any) -> bool:
    from django.contrib.auth.views import LoginView  # Costly, and needed only with OAuth on.

    if getattr(view, "view_class", None) is not LoginView:  # Any other may choose as it renders.
        return True
    try:
        get_template(view.view_initkwargs.get("template_name", LoginView.template_name))
    except TemplateDoesNotExist:
        return False
    return True


def _uses(middleware: str) -> bool:
    return any(path.endswith(f".{middleware}") for path in settings.MIDDLEWARE)
