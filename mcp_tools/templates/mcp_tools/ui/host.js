// A view's side of MCP Apps: JSON-RPC with the host, over postMessage.
window.mcp = (() => {
  const root = document.documentElement;
  const waiting = new Map(), latest = new Map(), events = new EventTarget();
  let lastId = 0;

  const post = (message) => parent.postMessage({ jsonrpc: "2.0", ...message }, "*");

  function send(method, params) {
    return new Promise((resolve, reject) => {
      waiting.set(++lastId, { resolve, reject });
      post({ id: lastId, method, params });
    });
  }

  // A listener that comes late is given what it missed, so the order of scripts does not matter.
  const on = (name) => (listener) => {
    events.addEventListener(name, () => listener(latest.get(name)));
    if (latest.has(name)) listener(latest.get(name));
  };

  function emit(name, value) {
    latest.set(name, value);
    events.dispatchEvent(new Event(name));
  }

  // Some results have their JSON only in the text. It gets the shape that structured content has.
  function opened(result) {
    const texts = (result.content ?? []).filter((each) => each.type === "text").map((each) => each.text);
    let data = result.structuredContent;
    try {
      if (!result.isError && !data) {
        const value = JSON.parse(texts[0]);
        data = value && typeof value === "object" && !Array.isArray(value) ? value : { result: value };
      }
    } catch {}
    return { ...result, data, text: texts.join("\n") };
  }

  function follow(changes) {
    const context = { ...latest.get("context"), ...changes };
    if (context.theme) root.dataset.theme = root.style.colorScheme = context.theme;
    for (const [name, value] of Object.entries(context.styles?.variables ?? {})) {
      root.style.setProperty(name, value ?? "");
    }
    emit("context", context);
  }

  const notifications = new Map([
    ["ui/notifications/tool-input", (params) => emit("input", params.arguments ?? {})],
    ["ui/notifications/tool-result", (params) => emit("result", opened(params))],
    ["ui/notifications/tool-cancelled", (params) => emit("cancel", params.reason ?? "")],
    ["ui/notifications/host-context-changed", follow],
  ]);

  addEventListener("message", ({ source, data }) => {
    if (source !== parent || data?.jsonrpc !== "2.0") return;
    const { id, method, params, result, error } = data;
    if (method === undefined) {
      if (error) waiting.get(id)?.reject(new Error(error.message));
      else waiting.get(id)?.resolve(result);
      waiting.delete(id);
    } else if (id === undefined) {
      notifications.get(method)?.(params ?? {});
    } else if (method === "ping" || method === "ui/resource-teardown") {
      post({ id, result: {} });
    } else {
      post({ id, error: { code: -32601, message: "Method not found" } });
    }
  });

  const ready = send("ui/initialize", {
    protocolVersion: "2026-01-26",
    appInfo: { name: "django-mcp-tools", version: "1" },
    appCapabilities: { availableDisplayModes: ["inline"] },
  }).then(({ hostCapabilities, hostContext }) => {
    mcp.capabilities = hostCapabilities ?? {};
    follow(hostContext);
    post({ method: "ui/notifications/initialized", params: {} });
    new ResizeObserver(() => {
      const height = Math.ceil(root.getBoundingClientRect().height);
      post({ method: "ui/notifications/size-changed", params: { height } });
    }).observe(root);
  });

  const request = (method, params = {}) => ready.then(() => send(method, params));

  // A host refuses these with a result, and not with an error.
  async function ask(method, params) {
    if ((await request(method, params))?.isError) throw new Error("The host refused.");
  }

  return {
    capabilities: {},
    onInput: on("input"),
    onResult: on("result"),
    onCancel: on("cancel"),
    onContext: on("context"),
    request,
    callTool: (name, args = {}) => request("tools/call", { name, arguments: args }).then(opened),
    say: (text) => ask("ui/message", { role: "user", content: [{ type: "text", text }] }),
    tellModel: (text) => ask("ui/update-model-context", { content: [{ type: "text", text }] }),
    openLink: (url) => ask("ui/open-link", { url }),
    download: (block) => ask("ui/download-file", { contents: [block] }),
  };
})();
