from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

View = TypeVar("View", bound=Callable[..., Any])


def keep_opener(view: View) -> View:
    """For each page of the sign-in. A client that opened it in a popup must hear back from it,
    and Django's default Cross-Origin-Opener-Policy cuts that tie for good.
    """

    @wraps(view)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        response = view(*args, **kwargs)
        response["Cross-Origin-Opener-Policy"] = "unsafe-none"
        return response

    wrapper.keeps_opener = True  # type: ignore[attr-defined]
    return cast(View, wrapper)
