"""What `manage.py mcp cleanup` removes of the toolkit's."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone
from oauth2_provider import models
from oauth2_provider.settings import oauth2_settings

from mcp_tools.models.base import primary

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
