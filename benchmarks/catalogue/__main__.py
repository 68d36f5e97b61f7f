"""Usage: python -m benchmarks.catalogue USERNAME FILE, on NetBox's settings and a trial database.

It renames a device and then renames it back. FILE gets the full list of tools, for peer.py.
"""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import django
from django.contrib.auth import get_user_model
from django.test import override_settings
from django.urls import get_resolver

from benchmarks.catalogue import report_hits

_ENCODING = import_module("bpe_openai").get_encoding("o200k_base")


def tokens(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    # In pieces, as the tokenizer limits its input.
    return sum(len(_ENCODING.encode(text[i : i + 100_000])) for i in range(0, len(text), 100_000))


class Agent:
    """Counts what it sends and the text that it gets back."""

    def __init__(self, username: str) -> None:
        from mcp_tools.testing import MCPClient

        self._client = MCPClient(get_user_model()._default_manager.get_by_natural_key(username))
        self.spent: list[int] = []

    def tools(self) -> Any:
        return self._client.request("tools/list")["tools"]

    def call(self, tool: str, /, **arguments: Any) -> Any:
        params = {"name": tool, "arguments": arguments}
        result = self._client.request("tools/call", params)
        assert not result.get("isError"), result
        self.spent.append(tokens(params) + tokens(result["content"][0]["text"]))
        return json.loads(result["content"][0]["text"])

    def search(self, query: str) -> list[str]:
        return [tool["name"] for tool in self.call("search_tools", query=query)["tools"]]

    def look_up(self, query: str, pattern: str) -> str:
        name = next(name for name in self.search(query) if re.fullmatch(pattern, name))
        self.call("describe_tool", name=name)
        return name


def first_requests(agent: Agent) -> None:
    started = time.process_time()
    agent.tools()
    listed = time.process_time()
    agent.search("list devices")
    searched = time.process_time()
    for _ in range(20):
        agent.search("list devices")
    print(
        f"CPU of the first list: {listed - started:.2f} s; first search: {searched - listed:.2f} s"
    )
    print(f"CPU of a later search: {(time.process_time() - searched) / 20 * 1000:.0f} ms")


def rename(agent: Agent) -> None:
    agent.spent = [tokens(agent.tools())]
    change = agent.look_up("Rename device sw3 in site AMS", r"partial_update_(dcim_)?device")
    find = agent.look_up("find a device by name", r"list_(dcim_)?device")
    filters = {"name": ["sw3"], "site": ["ams"]}
    (device,) = agent.call("call_read_tool", name=find, arguments=filters)["results"]
    renamed = {"id": device["id"], "name": "sw3-new"}
    assert agent.call("call_write_tool", name=change, arguments=renamed)["name"] == "sw3-new"
    print(f"Renaming a device: {sum(agent.spent):,} tokens, as {agent.spent}")
    agent.call("call_write_tool", name=change, arguments=renamed | {"name": "sw3"})


def main(username: str, file: str) -> None:
    django.setup()
    _ = get_resolver().url_patterns  # The site's own start-up, which any first request pays for.
    with override_settings(MCP_TOOLS={"LISTING": "search", "THROTTLE": None}):
        first_requests(agent := Agent(username))
        print(f"tools/list with search: {tokens(agent.tools()):,} tokens")
        report_hits(agent.search)
        rename(agent)
        with override_settings(MCP_TOOLS={}):
            started = time.process_time()
            everything = agent.tools()
            seconds = time.process_time() - started
        print(f"All {len(everything)} tools: {tokens(everything):,} tokens, {seconds:.1f} s of CPU")
        Path(file).write_text(json.dumps(everything))
        names = [tool["name"] for tool in everything]
        sizes = sorted((tokens(agent.call("describe_tool", name=name)), name) for name in names)
        print(f"describe_tool: median {sizes[len(sizes) // 2][0]}, largest {sizes[-1]}")
        print(f"The largest definition: {max((tokens(each), each['name']) for each in everything)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
