"""The MCP_TOOLS setting: its names, types and defaults. docs/settings.md describes each."""

from functools import cache, cached_property
from typing import Annotated, Any, Literal

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.encoding import force_str
from pydantic import (
    BaseModel,
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
)

RATE_PATTERN = r"^[1-9][0-9]{0,8}/(s|sec|second|m|min|minute|h|hour|d|day)$"
TOKEN_AUTHENTICATION = "mcp_tools.auth.TokenAuthentication"
OAUTH_AUTHENTICATION = "mcp_tools.oauth.authentication.OAuthAuthentication"
TOKEN_PREFIX = "mcp_"
RUN_IN_SITE = "mcp_tools.middleware.run_in_site"
METADATA_URL_NAME = "mcp-resource-metadata"
READ_SCOPE, WRITE_SCOPE = "mcp:read", "mcp:write"

Rate = Annotated[str, StringConstraints(pattern=RATE_PATTERN)]
Text = Annotated[str, BeforeValidator(force_str)]


class Settings(BaseModel, frozen=True):
    NAME: Text = "django"
    VERSION: Text = "1.0"
    INSTRUCTIONS: Text = ""
    EXCLUDE_APPS: tuple[str, ...] = ()
    LISTING: Literal["all", "search"] = "all"

    AUTHENTICATION_CLASSES: tuple[str, ...] = (TOKEN_AUTHENTICATION,)
    ALLOW_ANONYMOUS: bool = False
    ALLOWED_ORIGINS: tuple[str, ...] = ()
    AUTHORIZATION_SERVERS: tuple[str, ...] = ()
    OAUTH_INITIAL_SCOPES: tuple[str, ...] = (READ_SCOPE, WRITE_SCOPE)
    OAUTH_REGISTRATION_THROTTLE: Rate | None = "60/hour"
    SELF_SERVICE_TOKENS: bool = False

    CALL_MIDDLEWARE: tuple[str, ...] = ()
    IGNORED_ARGUMENTS: frozenset[str] = frozenset()
    EXPOSE_ERRORS: bool = False
    PORTABLE_SCHEMAS: bool = False
    MAX_ROWS: PositiveInt = 1_000
    MAX_TEXT_LENGTH: PositiveInt = 1_000_000
    MAX_VALUES: PositiveInt = 50_000
    MAX_EMBEDDED_FILE_SIZE: NonNegativeInt = 100_000
    MAX_UPLOAD_SIZE: PositiveInt = 100 * 2**20
    MAX_UPLOAD_BYTES_PER_USER: PositiveInt = 2**30
    FILE_STORAGE: str = "default"
    FILE_LINK_LIFETIME: PositiveFloat = 3600

    TIMEOUT: PositiveFloat | None = 300
    ASK_TIMEOUT: PositiveFloat = 600
    THROTTLE: Rate | None = "1200/min"
    MAX_CALLS_PER_USER: PositiveInt | None = 20
    MAX_STREAMS_PER_USER: PositiveInt | None = 20
    MAX_SESSIONS_PER_USER: PositiveInt | None = 1_000
    THREADS: PositiveInt = 32
    MAX_QUEUED_CALLS: NonNegativeInt = 128

    BACKGROUND_TIMEOUT: PositiveFloat | None = 3600
    APPROVAL_TIMEOUT: PositiveFloat = 3 * 86_400
    RESULT_LIFETIME: PositiveFloat = 86_400
    MAX_STORED_CALLS_PER_USER: PositiveInt | None = 20
    TASK_OPTIONS: dict[str, Any] = {}

    AUDIT: Literal["all", "writes", "off"] = "all"
    AUDIT_RETENTION_DAYS: PositiveInt | None = 90
    RECORD_CHANGES: bool = True
    CHANGES_EXCLUDE: tuple[str, ...] = ()
    BOOKKEEPING: tuple[str, ...] = ()
    SECRET_FIELDS: tuple[str, ...] = ()
    NOT_SECRET_FIELDS: tuple[str, ...] = ()
    BUS: Literal["database", "channels"] = "database"
    TRACING: bool = False

    @cached_property
    def uses_oauth(self) -> bool:
        return bool(self.AUTHORIZATION_SERVERS) or (
            OAUTH_AUTHENTICATION in self.AUTHENTICATION_CLASSES
        )


@cache
def get_settings() -> Settings:
    try:
        return Settings(**{"EXPOSE_ERRORS": settings.DEBUG, **getattr(settings, "MCP_TOOLS", {})})
    except ValidationError as error:
        problems = (f"MCP_TOOLS[{e['loc'][0]!r}]: {e['msg']}." for e in error.errors())
        raise ImproperlyConfigured(" ".join(problems)) from None


@receiver(setting_changed)
def _reload(*, setting: str, **kwargs: Any) -> None:
    if setting in {"MCP_TOOLS", "DEBUG"}:
        get_settings.cache_clear()
