import pytest

from mcp_tools.pages import register_pages
from mcp_tools.testing import MCPClient
from tests.pages import urls
from tests.site.desk.models import Ticket
from tests.support.http import text_of


class Visitor(MCPClient):
    def open(self, path, **arguments):
        return self._value("open_page", path=path, **arguments)

    def form(self, path, index=0):
        return self.open(path)["forms"][index]["form"]

    def submit(self, form, values=None, **arguments):
        return self._value("submit_form", form=form, values=values or {}, **arguments)

    def refusal(self, form, values=None, **arguments):
        return self.failure("submit_form", form=form, values=values or {}, **arguments)

    def failure(self, name, /, **arguments):
        result = self.call_tool(name, arguments)
        assert result.is_error, text_of(result)
        return text_of(result)

    def _value(self, name, /, **arguments):
        result = self.call_tool(name, arguments)
        assert not result.is_error, text_of(result)
        return result.structured_content


@pytest.fixture
def visit(settings, registry, clerk):
    """Open the site's pages, and give a client."""
    settings.ROOT_URLCONF = "tests.pages.urls"

    def visit(include="*", **keywords):
        keywords = {"writes": True, "exclude": ["*:safe"], **keywords}
        register_pages(include, registry=registry, **keywords)
        return Visitor(clerk, registry=registry)

    return visit


@pytest.fixture
def agent(visit):
    return visit()


@pytest.fixture
def ticket(clerk):
    return Ticket.objects.create(team=clerk.team, owner=clerk, title="Leak")


@pytest.fixture
def show(agent, monkeypatch):
    """Open a page that has this template."""

    def show(html, **arguments):
        monkeypatch.setattr(urls.shown, "html", html, raising=False)
        return agent.open("/shown/", **arguments)

    return show
