"""The app's own tokens, and the keys by which any credential is withdrawn.

A client keeps its key through every refresh and every further consent.
"""

import secrets
from datetime import MAXYEAR, datetime
from typing import Any, ClassVar

from django.conf import settings
from django.db import models
from django.db.models.signals import post_delete
from django.dispatch import Signal, receiver
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.conf import TOKEN_PREFIX
from mcp_tools.database.rows import digest
from mcp_tools.models.base import BaseModel, BaseQuerySet

# Sent by the model that was written, with `key` and `user_id`. It is None for a deleted client.
withdrawn = Signal()

TOKEN_KEY, CLIENT_KEY = "token-", "client-"  # How the keys begin.


def token_key(token_id: Any) -> str:
    return f"{TOKEN_KEY}{token_id}"


MAX_DAYS = 36_500  # The furthest expiry that a form or the command takes.


class AccessTokenManager(models.Manager["AccessToken"]):
    def get_queryset(self) -> models.QuerySet["AccessToken"]:
        return BaseQuerySet(self.model, using=self._db)

    def issue(self, user: Any, name: str = "", **limits: Any) -> tuple["AccessToken", str]:
        """A saved token and its secret, which cannot be had again."""
        token = self.model(user=user, name=name, **limits)
        secret = token.generate_secret()
        token.save(using=self._db)
        return token, secret


class AccessToken(BaseModel):
    """A bearer token that acts as its user, with at most that user's rights."""

    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="mcp_tokens", verbose_name=_("user")
    )
    name = models.CharField(_("name"), max_length=100, help_text=_("Where it will be used."))
    # The secret is random, so a fast hash protects it as well as a slow one would.
    digest = models.CharField(max_length=64, unique=True, editable=False)
    preview = models.CharField(_("starts with"), max_length=10, editable=False)
    read_only = models.BooleanField(
        _("read-only"), default=False, help_text=_("Allow only tools that change nothing.")
    )
    tools = models.JSONField(_("only these tools"), default=list, blank=True)
    created_at = models.DateTimeField(_("created"), default=timezone.now, editable=False)
    expires_at = models.DateTimeField(_("expires"), null=True, blank=True)
    revoked_at = models.DateTimeField(_("revoked"), null=True, editable=False)
    last_used_at = models.DateTimeField(_("last used"), null=True, editable=False)

    objects: ClassVar[AccessTokenManager] = AccessTokenManager()

    class Meta:
        verbose_name = _("token")
        verbose_name_plural = _("tokens")

    def __str__(self) -> str:
        return self.name or f"{self.preview}…"

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()

    @property
    def expiry(self) -> datetime | None:
        """To show. The year 9999 stands for never, and overflows in some time zones."""
        return self.expires_at if self.expires_at and self.expires_at.year < MAXYEAR else None

    @property
    def credential_key(self) -> str:
        return token_key(self.pk)

    def generate_secret(self) -> str:
        secret = TOKEN_PREFIX + secrets.token_urlsafe(32)
        self.digest, self.preview = digest(secret), secret[:10]
        return secret

    def revoke(self) -> None:
        self.revoked_at = self.revoked_at or timezone.now()
        self.save(update_fields=["revoked_at"])
        withdrawn.send(AccessToken, key=self.credential_key, user_id=self.user_id)


class ConnectedApp(AccessToken):
    """Gives the admin's list of connected apps its place in the menu."""

    class Meta:
        proxy = True
        verbose_name = _("connected app")
        verbose_name_plural = _("connected apps")
        default_permissions = ()


@receiver(post_delete, sender=AccessToken)
def _deleted(*, instance: AccessToken, **kwargs: Any) -> None:
    withdrawn.send(AccessToken, key=instance.credential_key, user_id=instance.user_id)
