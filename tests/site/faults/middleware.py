from contextvars import ContextVar

from django.db import transaction

left = ContextVar("left", default="nothing")


def in_a_transaction(get_response):
    """As django-reversion's: it opens a transaction, and reads what the view left for it."""

    def middleware(request):
        with transaction.atomic():
            response = get_response(request)
        response["Left"] = left.get()
        return response

    return middleware


def rolling_back(get_response):
    def middleware(request):
        with transaction.atomic():
            response = get_response(request)
            transaction.set_rollback(True)
        return response

    return middleware
