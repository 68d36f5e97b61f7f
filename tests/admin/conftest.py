import pytest
from django.urls import reverse

from mcp_tools.admin.tool_lists import add_missing_rows
from mcp_tools.models import ToolSetting
from tests.site.desk.models import Member


@pytest.fixture
def browser(client, boss):
    client.force_login(boss)
    add_missing_rows()  # As opening the list of tools does.
    return client


@pytest.fixture
def become(browser):
    """Sign in as a staff member with just these permissions."""

    def become(*codenames):
        member = Member.objects.make(f"staff{Member.objects.count()}", *codenames, is_staff=True)
        browser.force_login(member)
        return member

    return become


def url(name, *args, site="admin"):
    return reverse(f"{site}:mcp_tools_{name}", args=args)


def tool_url(page, name):
    return url(f"toolsetting_{page}", ToolSetting.objects.get(name=name).pk)
