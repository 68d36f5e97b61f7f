import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mcp_tools.declarations.completions import Completable
from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.results import as_text, json_text, wire, within_limit
from mcp_tools.files.results import ReturnedFile
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.protocol.uris import URITemplate


@dataclass(frozen=True, eq=False, kw_only=True)
class Resource(Completable):
    uri: str
    mime_type: str = ""

    def prepare(self) -> None:
        super().prepare()
        required = set(self.handler.contract.input_schema.get("required", ()))
        with blame(self.handler.location):
            if unknown := set(self.template.names) - self.arguments.keys():
                raise ValueError(f"the URI has the variable {min(unknown)!r}. Add that parameter.")
            if missing := required - set(self.template.path_names):
                raise ValueError(
                    f"parameter {min(missing)!r} is not in the URI's path. Add {{{min(missing)}}} "
                    "to the path, or give the parameter a default."
                )

    @cached_property
    def template(self) -> URITemplate:
        with blame(self.handler.location):
            return URITemplate(self.uri)

    def definition(self) -> JSON:
        definition = super().definition()
        if not self.description and self.handler.contract.docstring:
            # A resource lists no parameters for their descriptions to go to.
            definition["description"] = self.handler.contract.docstring
        definition["uriTemplate" if self.template.names else "uri"] = self.uri
        return {**definition, "mimeType": self.mime_type} if self.mime_type else definition

    def result(self, value: Any, uri: str) -> JSON:
        if isinstance(value, wire_types.ReadResourceResult):
            return wire(value)
        if isinstance(value, ReturnedFile):
            content = value.contents()
            kind = content.pop("mimeType")
        elif isinstance(value, bytes | bytearray | memoryview):
            kind, content = "application/octet-stream", {"blob": base64.b64encode(value).decode()}
        elif (text := as_text(value)) is not None:
            kind, content = "text/plain", {"text": within_limit(text)}
        else:
            text = json_text(self.handler.contract.returns.data(value))
            kind, content = "application/json", {"text": within_limit(text)}
        return {"contents": [{"uri": uri, "mimeType": self.mime_type or kind, **content}]}
