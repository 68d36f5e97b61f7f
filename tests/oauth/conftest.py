import secrets
from datetime import timedelta

import pytest
from django.utils import timezone
from oauth2_provider.models import AccessToken

from mcp_tools.conf import OAUTH_AUTHENTICATION, TOKEN_AUTHENTICATION

AUTHENTICATORS = {"AUTHENTICATION_CLASSES": [TOKEN_AUTHENTICATION, OAUTH_AUTHENTICATION]}


@pytest.fixture(autouse=True)
def _oauth_on(configure):
    configure(**AUTHENTICATORS)


def issue(user, **changes):
    """A token as the toolkit would have issued it. Its `token` is the secret."""
    fields = {
        "token": secrets.token_hex(),
        "scope": "mcp:read mcp:write",
        "resource": ["http://testserver/mcp"],
        "expires": timezone.now() + timedelta(hours=1),
    }
    return AccessToken.objects.create(user=user, **fields | changes)
