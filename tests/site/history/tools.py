import time

from mcp_tools import tool
from tests.site.desk.tools import is_open
from tests.site.history.models import Page


@tool
def add_page(title: str) -> None:
    """Add a page."""
    Page.objects.create(title=title)


@tool
async def add_page_async(title: str) -> None:
    """Add a page."""
    await Page.objects.acreate(title=title)


@tool(undoable=True)
def retitle_pages(title: str, gate: str = "") -> None:
    """At a gate, it has written and has yet to commit."""
    for page in Page.objects.all():
        page.title = title
        page.save()
    while gate and not is_open(gate):
        time.sleep(0.02)


tool(add_page, name="add_page_carefully", confirm=True)
tool(add_page, name="add_page_once_approved", approval="history.add_page", rehearse=True)
