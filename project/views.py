from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse

from mcp_tools import registry


def home(request: HttpRequest) -> HttpResponse:
    context = {"url": request.build_absolute_uri(reverse("mcp")), "tools": sorted(registry.tools)}
    return render(request, "home.html", context)
