from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse

from mcp_tools import registry
from mcp_tools.calls import catalog


def home(request: HttpRequest) -> HttpResponse:
    tools = sorted(entry.label for entry in catalog.load().entries(registry) if entry.enabled)
    context = {"url": request.build_absolute_uri(reverse("mcp")), "tools": tools}
    return render(request, "home.html", context)
