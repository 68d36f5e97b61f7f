from django.core.exceptions import ImproperlyConfigured


class ToolError(Exception):
    """Fail a call on purpose. The message is meant for the model."""


class InvalidArguments(ToolError):
    """The arguments do not fit the contract, so the handler never ran."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n- ".join(["Invalid arguments:", *problems]))
        self.problems = problems


class DeclarationError(ImproperlyConfigured):
    """A tool, resource or prompt is declared in a way that cannot work."""
