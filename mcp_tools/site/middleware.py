"""Which of the site's MIDDLEWARE is its own, and so may hold rules about who sees what."""

from django.conf import settings

from mcp_tools.conf import RUN_IN_SITE, get_settings

# These decide nothing for an endpoint, or only in cases that the router passes on to Django.
HARMLESS_MIDDLEWARE = frozenset(
    {
        "corsheaders.middleware.CorsMiddleware",
        "debug_toolbar.middleware.DebugToolbarMiddleware",
        "django.contrib.admindocs.middleware.XViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
        "django.contrib.flatpages.middleware.FlatpageFallbackMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
        "django.contrib.redirects.middleware.RedirectFallbackMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.clickjacking.XFrameOptionsMiddleware",
        "django.middleware.common.BrokenLinkEmailsMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csp.ContentSecurityPolicyMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.middleware.gzip.GZipMiddleware",
        "django.middleware.http.ConditionalGetMiddleware",
        "django.middleware.locale.LocaleMiddleware",
        "django.middleware.security.SecurityMiddleware",
        "whitenoise.middleware.WhiteNoiseMiddleware",
    }
)


def own_middleware() -> list[str]:
    return [path for path in settings.MIDDLEWARE if path not in HARMLESS_MIDDLEWARE]


def needs_site_pass() -> bool:
    """Whether the project's tools, permissions, resources and prompts run inside MIDDLEWARE."""
    is_plain = HARMLESS_MIDDLEWARE.issuperset(settings.MIDDLEWARE)
    return not is_plain or RUN_IN_SITE in get_settings().CALL_MIDDLEWARE
