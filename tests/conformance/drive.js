// Drives the fixture server with the official TypeScript client, and prints what it saw as JSON.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, revision] = process.argv.slice(2);
const stateless = revision === "2026-07-28";
const client = new Client(
    { name: "typescript", version: "1" },
    {
        capabilities: { elicitation: {}, sampling: {} },
        ...(stateless
            ? { versionNegotiation: { mode: { pin: revision } } }
            : { supportedProtocolVersions: [revision] }),
    },
);
client.setRequestHandler("elicitation/create", async () => ({
    action: "accept",
    content: { name: "Typed" },
}));
client.setRequestHandler("sampling/createMessage", async () => ({
    role: "assistant",
    model: "stand-in",
    content: { type: "text", text: "Sampled" },
}));
const changed = new Promise((resolve) =>
    client.setNotificationHandler("notifications/tools/list_changed", () => resolve(true)),
);
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
if (stateless) await client.listen({ toolsListChanged: true });

const call = (name, args = {}, options) => client.callTool({ name, arguments: args }, options);
const progress = [];
const seen = {
    revision: client.getNegotiatedProtocolVersion(),
    tools: (await client.listTools()).tools.map((tool) => tool.name),
    structured: await call("structured_result"),
    link: await call("linked_result"),
    header: await call("test_custom_header", { region: "Évora" }),
    failure: await call("test_error_handling"),
    asked: await call("test_input_required_result_elicitation"),
    sampled: await call("test_sampling", { prompt: "Hello" }),
    slow: await call("test_tool_with_progress", {}, { onprogress: (p) => progress.push(p.progress) }),
    progress,
    resource: await client.readResource({ uri: "test://template/7/data" }),
    prompt: await client.getPrompt({ name: "test_simple_prompt" }),
};
await call("test_trigger_tool_change");
seen.notified = await changed;
await client.close();
console.log(JSON.stringify(seen));
