from dataclasses import dataclass
from typing import Any

from mcp_tools.declarations.completions import Completable
from mcp_tools.declarations.results import content_block, wire
from mcp_tools.protocol import JSON, wire_types


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Completable):
    def definition(self) -> JSON:
        required = self.handler.contract.input_schema.get("required", ())
        arguments = []
        for name, schema in self.arguments.items():
            argument = {"name": name, "required": name in required}
            if "description" in schema:
                argument["description"] = schema["description"]
            arguments.append(argument)
        return {**super().definition(), "arguments": arguments}

    def result(self, value: Any) -> JSON:
        if isinstance(value, wire_types.GetPromptResult):
            return wire(value)
        items = value if isinstance(value, list | tuple) else [value]
        return {"messages": [_message(item) for item in items]}


def _message(item: Any) -> JSON:
    if isinstance(item, dict) and item.keys() == {"role", "content"}:
        content = item["content"]
        block = content if isinstance(content, dict) else content_block(content)
        item = wire_types.PromptMessage.model_validate({**item, "content": block})
    if isinstance(item, wire_types.PromptMessage):
        return {"role": item.role, "content": content_block(item.content)}
    return {"role": "user", "content": content_block(item)}
