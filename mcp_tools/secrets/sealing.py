"""Encrypting what has to be kept, under a key that is derived from SECRET_KEY."""

import base64
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from django.conf import settings
from django.utils.crypto import salted_hmac

PREFIX = "sealed:"


class BrokenSeal(Exception):
    """It was altered, or its key is in neither SECRET_KEY nor SECRET_KEY_FALLBACKS."""


def seal(text: str) -> str:
    """The result is ASCII, whatever the text holds."""
    token: bytes = _cipher().encrypt(text.encode(errors="surrogatepass"))
    return PREFIX + token.decode()


def unseal(sealed: str) -> str:
    try:
        text: bytes = _cipher().decrypt(sealed.removeprefix(PREFIX))
        return text.decode(errors="surrogatepass")
    except (_fernet().InvalidToken, ValueError):
        raise BrokenSeal from None


def _cipher() -> Any:
    return _cipher_for(settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)


@lru_cache(1)
def _cipher_for(*secrets: str | bytes) -> Any:
    keys = (salted_hmac("mcp_tools.sealing", "", each, algorithm="sha256") for each in secrets)
    return _fernet().MultiFernet(
        [_fernet().Fernet(base64.urlsafe_b64encode(key.digest())) for key in keys]
    )


@cache
def _fernet() -> Any:
    return import_module("cryptography.fernet")  # Not at start-up: most processes seal nothing.
