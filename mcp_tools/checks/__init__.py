"""System checks. docs/checks.md lists them."""

from django.core.checks import Tags, register

from mcp_tools.checks import configuration, declarations, oauth

register(configuration.check_settings, "mcp_tools")
register(configuration.check_tenants, "mcp_tools")
register(configuration.check_bus, "mcp_tools")
register(configuration.check_routes, "mcp_tools", Tags.urls)
register(configuration.check_hidden_endpoints, "mcp_tools", Tags.urls)
register(configuration.check_connections, "mcp_tools")
register(configuration.check_deployed_connections, "mcp_tools", deploy=True)
register(configuration.check_sqlite, "mcp_tools", deploy=True)
register(declarations.check_tools, "mcp_tools")
register(declarations.check_listings, "mcp_tools")
register(declarations.check_deployed_listings, "mcp_tools", deploy=True)
register(declarations.check_queue, "mcp_tools")
register(declarations.check_approvals, "mcp_tools")
register(declarations.check_skills, "mcp_tools")
register(oauth.check_setup, "mcp_tools")
register(oauth.check_browser_policies, "mcp_tools")
register(oauth.check_toolkit_settings, "mcp_tools", Tags.security, deploy=True)
register(configuration.check_deployment, "mcp_tools", Tags.security, deploy=True)
