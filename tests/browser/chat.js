// A chat's part in MCP Apps, played by the official client and the official host bridge.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { AppBridge, PostMessageTransport, getToolUiResourceUri } from "@modelcontextprotocol/ext-apps/app-bridge";

const host = { name: "chat", version: "1" };
const extensions = { "io.modelcontextprotocol/ui": { mimeTypes: ["text/html;profile=mcp-app"] } };
const client = new Client(host, { capabilities: { extensions } });

window.asked = []; // What the view has asked of the host.

window.connect = (token) => {
  const requestInit = { headers: { Authorization: `Bearer ${token}` } };
  return client.connect(new StreamableHTTPClientTransport(new URL("/mcp", location), { requestInit }));
};

window.readView = async (name) => {
  const tool = (await client.listTools()).tools.find((each) => each.name === name);
  return (await client.readResource({ uri: getToolUiResourceUri(tool) })).contents[0];
};

window.show = async ({ name, args, capabilities, hostContext, dropsMeta }) => {
  await window.bridge?.close();
  const frame = Object.assign(document.createElement("iframe"), { sandbox: "allow-scripts" });
  document.body.replaceChildren(frame);
  const bridge = (window.bridge = new AppBridge(client, host, capabilities, { hostContext }));
  const note = (kind) => async (params) => (asked.push([kind, params]), {});
  bridge.onsizechange = ({ height }) => (frame.style.height = `${height}px`);
  bridge.onopenlink = note("link");
  bridge.ondownloadfile = note("download");
  bridge.onmessage = note("message");
  bridge.onupdatemodelcontext = note("context");
  const initialized = new Promise((resolve) => (bridge.oninitialized = resolve));
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.src = "/chat/view";
  const [result] = await Promise.all([client.callTool({ name, arguments: args }), initialized]);
  await bridge.sendToolInput({ arguments: args });
  await bridge.sendToolResult(dropsMeta ? { ...result, _meta: undefined } : result);
  return result;
};
