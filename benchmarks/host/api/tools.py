from benchmarks.host.api.views import ProductViewSet
from mcp_tools.drf import register_viewset

register_viewset(ProductViewSet, actions={"list": {"name": "browse_products"}})
