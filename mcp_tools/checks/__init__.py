"""System checks. docs/checks.md lists them."""

from django.core.checks import Tags, register

from mcp_tools.checks import configuration, declarations, deployment

register(configuration.check_settings, "mcp_tools")
register(configuration.check_bus, "mcp_tools")
register(configuration.check_routes, "mcp_tools", Tags.urls)
register(declarations.check_tools, "mcp_tools")
register(deployment.check_deployment, "mcp_tools", Tags.security, deploy=True)
