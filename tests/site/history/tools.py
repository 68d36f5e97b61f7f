from mcp_tools import tool
from tests.site.history.models import Page


@tool
def add_page(title: str) -> None:
    """Add a page."""
    Page.objects.create(title=title)


@tool
async def add_page_async(title: str) -> None:
    """Add a page."""
    await Page.objects.acreate(title=title)


tool(add_page, name="add_page_carefully", confirm=True)
tool(add_page, name="add_page_once_approved", approval="history.add_page", rehearse=True)
