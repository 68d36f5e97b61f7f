"""Encrypting what has to be kept, under a key that is derived from SECRET_KEY."""

import base64
from functools import lru_cache

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.utils.crypto import salted_hmac

PREFIX = "sealed:"


class BrokenSeal(Exception):
    """It was altered, or its key is in neither SECRET_KEY nor SECRET_KEY_FALLBACKS."""


def seal(text: str) -> str:
    """The result is ASCII, whatever the text holds."""
    return PREFIX + _cipher().encrypt(text.encode(errors="surrogatepass")).decode()


def unseal(sealed: str) -> str:
    try:
        return _cipher().decrypt(sealed.removeprefix(PREFIX)).decode(errors="surrogatepass")
    except (InvalidToken, ValueError):
        raise BrokenSeal from None


def _cipher() -> MultiFernet:
    return _cipher_for(settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)


@lru_cache(1)
def _cipher_for(*secrets: str | bytes) -> MultiFernet:
    keys = (salted_hmac("mcp_tools.sealing", "", each, algorithm="sha256") for each in secrets)
    return MultiFernet([Fernet(base64.urlsafe_b64encode(key.digest())) for key in keys])
