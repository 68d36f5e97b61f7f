"""The endpoints as an OAuth resource server. Safe to import from a settings file."""

from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE
from mcp_tools.oauth.browsers import keep_opener

__all__ = ["TOOLKIT_SETTINGS", "keep_opener"]

# What we recommend for django-oauth-toolkit: OAUTH2_PROVIDER = {**TOOLKIT_SETTINGS, ...}
TOOLKIT_SETTINGS = {
    "SCOPES": {
        READ_SCOPE: "Look things up, with the tools that change nothing",
        WRITE_SCOPE: "Make changes, with every tool that you are allowed to use",
    },
    # For clients that staff made. One that registered itself gets OAUTH_INITIAL_SCOPES.
    "DEFAULT_SCOPES": [READ_SCOPE],
    "OAUTH2_VALIDATOR_CLASS": "mcp_tools.oauth.validators.Validator",
    "APPLICATION_ADMIN_CLASS": "mcp_tools.oauth.admin.ApplicationAdmin",
    "ACCESS_TOKEN_ADMIN_CLASS": "mcp_tools.oauth.admin.AccessTokenAdmin",
    "REFRESH_TOKEN_ADMIN_CLASS": "mcp_tools.oauth.admin.RefreshTokenAdmin",
    # Clients introduce themselves, by registering or with a metadata document.
    "DCR_ENABLED": True,
    "DCR_REGISTRATION_PERMISSION_CLASSES": ["oauth2_provider.dcr.AllowAllDCRPermission"],
    "CIMD_ENABLED": True,
    "CIMD_METADATA_FETCHER": "mcp_tools.oauth.registration.Fetcher",
    "CIMD_REGISTRATION_PERMISSION_CLASSES": ["mcp_tools.oauth.registration.Throttle"],
    "OAUTH2_GRANT_TYPES_SUPPORTED": ["authorization_code", "refresh_token"],
    "OAUTH2_RESPONSE_TYPES_SUPPORTED": ["code"],
    "OAUTH2_TOKEN_ENDPOINT_AUTH_METHODS_SUPPORTED": [
        "none",
        "client_secret_post",
        "client_secret_basic",
    ],
    # The validator keeps "http" to loopback addresses.
    "ALLOWED_REDIRECT_URI_SCHEMES": ["https", "http", "cursor", "vscode", "vscode-insiders"],
    "ALLOW_LOCALHOST_LOOPBACK": True,
    "ACCESS_TOKEN_EXPIRE_SECONDS": 3600,
    "REFRESH_TOKEN_REUSE_PROTECTION": True,
    "PKCE_REQUIRED": True,
    "COMPLIANT_BCP_RFC9700_ACCESS_TOKEN_TRANSPORT": True,
    "COMPLIANT_BCP_RFC9700_AUTHZ_RESPONSE_ISS": True,
    "COMPLIANT_BCP_RFC9700_IMPLICIT_GRANT": True,
    "COMPLIANT_BCP_RFC9700_PASSWORD_GRANT": True,
    "COMPLIANT_BCP_RFC9700_PKCE_METHOD": True,
    "COMPLIANT_BCP_RFC9700_TOKEN_STORAGE": True,
}
