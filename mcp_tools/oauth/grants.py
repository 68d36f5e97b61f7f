"""What users have granted to clients: the toolkit's codes and tokens, and removing old ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.contrib.auth import get_user_model
from django.db import connections, router
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone
from oauth2_provider import models
from oauth2_provider.settings import oauth2_settings

from mcp_tools import bus
from mcp_tools.calls.callers import client_key
from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE
from mcp_tools.database import writing
from mcp_tools.database.rows import primary
from mcp_tools.oauth.clients import read_only
from mcp_tools.sessions import credential_topic

# For this long after a refresh token is used, using it again gives another pair of tokens.
REUSE_WINDOW = timedelta(seconds=30)

_HAS_MCP_SCOPE = Q(scope__contains=READ_SCOPE) | Q(scope__contains=WRITE_SCOPE)


@contextmanager
def locked(user_id: Any) -> Iterator[None]:
    """A transaction in which nobody else issues or ends this user's tokens.

    Without it, a refresh that is under way would leave new tokens behind a withdrawal.
    """
    tokens, users = models.get_access_token_model(), primary(get_user_model())
    no_key = connections[users.db].features.has_select_for_no_key_update
    with writing(tokens):
        list(users.select_for_update(no_key=no_key).filter(pk=user_id).values_list("pk"))
        yield


def access_tokens() -> QuerySet[Any]:
    """Those that a user can withdraw: any of a client's, and those for MCP that have no client."""
    rows: QuerySet[Any] = primary(models.get_access_token_model())
    # A client that registered from a signed-in browser manages itself with a token of theirs.
    rows = rows.exclude(scope=oauth2_settings.DCR_REGISTRATION_SCOPE)
    return rows.filter(Q(application__isnull=False) | _HAS_MCP_SCOPE)


def live_tokens() -> QuerySet[Any]:
    """Access tokens that work, or that can be refreshed."""
    refreshable = Q(refresh_token__isnull=False, refresh_token__revoked=None)
    return access_tokens().filter(Q(expires__gt=timezone.now()) | refreshable)


def live_codes() -> QuerySet[Any]:
    rows: QuerySet[Any] = primary(models.get_grant_model())
    return rows.filter(expires__gt=timezone.now())


def refresh_tokens() -> QuerySet[Any]:
    rows: QuerySet[Any] = primary(models.get_refresh_token_model())
    return rows


def successor(spent: Any) -> Any:
    """The live refresh token that replaced one which was used within REUSE_WINDOW, if any."""
    if not (spent.revoked and spent.token_family):
        return None
    if timezone.now() - spent.revoked > REUSE_WINDOW:
        return None
    # Revoking sets the same column as using does, but is followed by no new token.
    later = refresh_tokens().filter(token_family=spent.token_family, created__gte=spent.revoked)
    live = later.filter(revoked=None, access_token__isnull=False)
    return live.select_related("access_token").order_by("created").first()


def able_to_write(user_id: Any, application_id: Any) -> list[Any]:
    """The tokens and codes with which a client may write as a user."""
    held = {"user": user_id, "application": application_id, "scope__contains": WRITE_SCOPE}
    return [*live_tokens().filter(**held), *live_codes().filter(**held)]


def make_read_only(user_id: Any, application_id: Any) -> None:
    """A refresh token has the scopes of its access token, so this holds for refreshes too."""
    with locked(user_id):
        for row in able_to_write(user_id, application_id):
            primary(type(row)).filter(pk=row.pk).update(scope=read_only(row.scope))


def recheck_streams(user_id: Any, application_id: Any) -> None:
    """After some of a client's tokens are revoked. Its sessions stay, for those that are left."""
    topic = credential_topic(client_key(application_id))
    database = router.db_for_write(models.get_access_token_model())
    bus.publish_on_commit(topic, {"user": str(user_id), "recheck": True}, database)


def end(user_id: Any, application_id: Any) -> None:
    """Delete all that lets a client act as a user."""
    held = {"user": user_id, "application": application_id}
    with locked(user_id):
        primary(models.get_grant_model()).filter(**held).delete()
        refresh_tokens().filter(**held).delete()
        access_tokens().filter(**held).delete()
        primary(models.get_id_token_model()).filter(**held).delete()


GRACE = timedelta(days=7)


def stale_rows() -> Iterator[tuple[str, QuerySet[Any]]]:
    """Clients that registered themselves, and hold nothing that a user gave them."""
    now, application = timezone.now(), models.get_application_model()
    in_use = (
        # Each registration comes with a token for managing it, which says nothing about use.
        primary(models.get_access_token_model())
        .filter(expires__gt=now)
        .exclude(scope=oauth2_settings.DCR_REGISTRATION_SCOPE),
        primary(models.get_refresh_token_model()).filter(revoked=None),
        primary(models.get_grant_model()).filter(expires__gt=now),
    )
    unused = (
        primary(application)
        .exclude(registration_source=application.RegistrationSource.MANUAL)
        .filter(created__lt=now - GRACE)
        .filter(*(~Exists(rows.filter(application=OuterRef("pk"))) for rows in in_use))
    )
    yield "unused client registrations", unused
