from mcp_tools.ninja import register_ninja

register_ninja("benchmarks.host.ninja_api.urls.api")
