"""Middleware of the site's own, written as Django's manual writes it: a sync function."""

import uuid
from collections.abc import Callable
from typing import Any


def request_id(get_response: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def middleware(request: Any) -> Any:
        request.id = uuid.uuid4().hex
        response = get_response(request)
        response["X-Request-ID"] = request.id
        return response

    return middleware
