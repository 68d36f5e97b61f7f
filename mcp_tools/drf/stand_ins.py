from collections.abc import Iterator
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.models import AnonymousUser


def stand_in_users() -> Iterator[Any]:
    """Whom to describe a serializer for: nobody or, if it needs a user, one who is not stored."""
    yield AnonymousUser()
    user: Any = get_user_model()()
    user.pk = 0 if user.pk is None else user.pk  # A queryset refuses to filter by one with no key.
    yield user
