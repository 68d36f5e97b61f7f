"""The admin sites that a project routes, which need not include Django's default one.

Apps register with the default site, and so do we. Which site a project serves is known only once
its URLconf is loaded, and by then that site has listed its URLs. So ours are added to that list.
"""

import logging
import threading
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import apps
from django.core.signals import request_started
from django.dispatch import receiver
from django.urls import URLResolver, clear_url_caches, get_resolver

logger = logging.getLogger("mcp_tools")

_lock = threading.Lock()


def routed_sites(resolver: URLResolver) -> dict[Any, URLResolver]:
    """Each site, with the resolver that has its URLs."""
    return dict(_routes(resolver))


def _routes(resolver: URLResolver) -> Iterator[tuple[Any, URLResolver]]:
    for pattern in resolver.url_patterns:
        if isinstance(pattern, URLResolver):
            yield from _routes(pattern)
        elif site := getattr(pattern.callback, "admin_site", None):
            yield site, resolver


def main_site() -> Any:
    """The default site, unless the project routes just one, and that is another."""
    from django.contrib import admin

    sites = list(routed_sites(get_resolver()))
    return sites[0] if len(sites) == 1 else admin.site


@receiver(request_started)
def _before_request(**kwargs: Any) -> None:
    try:
        resolver = get_resolver()
        _ = resolver.url_patterns
    except Exception:  # Django will meet it too, where it can show its error page.
        return
    _once_for(resolver)


@cache
def _once_for(root: URLResolver) -> None:
    try:
        _add_pages(root)
    except Exception:  # The request is the project's own, and must not fail for this.
        logger.exception("The MCP pages could not be added to the project's admin site.")


def _add_pages(root: URLResolver) -> None:
    """Give the main site our pages, if it is the project's own and has none of them."""
    if not apps.is_installed("django.contrib.admin"):
        return
    from django.contrib import admin

    site, models = main_site(), list(apps.get_app_config("mcp_tools").get_models())
    resolver = routed_sites(root).get(site)
    # Another class of resolver may put guards around the views that it was given.
    if site == admin.site or type(resolver) is not URLResolver:
        return
    with _lock:
        patterns = resolver.url_patterns
        if any(map(site.is_registered, models)) or not isinstance(patterns, list):
            return
        pages = import_module("mcp_tools.admin")
        pages.register(site)
        site.unregister([model for model in models if _was_removed(model, site, admin.site)])
        known = {str(each.pattern) for each in patterns}
        names = [getattr(each, "name", None) for each in patterns]
        # Where the site itself would have put them, which is before its catch-all.
        place = names.index("app_list") if "app_list" in names else -1
        patterns[place:place] = [each for each in site.get_urls() if str(each.pattern) not in known]
        clear_url_caches()


def _was_removed(model: Any, site: Any, default: Any) -> bool:
    """A project that took a page off the default site does not want it."""
    return bool(site.is_registered(model) and not default.is_registered(model))
