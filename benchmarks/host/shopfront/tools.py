from mcp_tools.pages import register_pages

register_pages(["product-*"], writes=True)
