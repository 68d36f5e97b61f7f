"""System checks. docs/checks.md lists them."""

from django.core.checks import Tags, register

from mcp_tools.checks import configuration, declarations, deployment, oauth

register(configuration.check_settings, "mcp_tools")
register(configuration.check_bus, "mcp_tools")
register(configuration.check_routes, "mcp_tools", Tags.urls)
register(declarations.check_tools, "mcp_tools")
register(oauth.check_setup, "mcp_tools")
register(oauth.check_browser_policies, "mcp_tools")
register(oauth.check_toolkit_settings, "mcp_tools", Tags.security, deploy=True)
register(deployment.check_deployment, "mcp_tools", Tags.security, deploy=True)
