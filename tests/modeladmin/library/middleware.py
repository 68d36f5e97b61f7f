from django.http import HttpResponseForbidden
from django.utils import timezone, translation

requests = []


def branches(get_response):
    """Gives each user a branch, and those of Berlin their own clock and language."""

    def middleware(request):
        requests.append(request.path)
        request.branch = getattr(request.user, "team", "")
        if request.branch == "closed":
            return HttpResponseForbidden()
        if request.branch != "berlin":
            return get_response(request)
        with timezone.override("Europe/Berlin"), translation.override("de"):
            return get_response(request)

    return middleware
