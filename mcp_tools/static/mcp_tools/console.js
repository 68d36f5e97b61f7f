"use strict";

// Try it, with live progress and a way to cancel. Without this script, it is an ordinary form.
{
    const form = document.getElementById("mcp-console");
    const body = document.getElementById("mcp-console-body");
    const failure = document.getElementById("mcp-failure");
    const running = document.getElementById("mcp-running");
    const steps = running.querySelector("ol");
    const cancel = running.querySelector("button");

    // The second click of a double click may land on a button that the first has just brought up.
    const ignoreSecondClick = (event) => {
        if (event.detail > 1 && event.target.closest("button")) {
            event.preventDefault();
            event.stopPropagation();
        }
    };
    form.addEventListener("click", ignoreSecondClick, { capture: true });

    form.addEventListener("submit", async (event) => {
        event.preventDefault();
        if (!running.hidden) return;
        const data = new URLSearchParams(new FormData(form, event.submitter));
        steps.replaceChildren();
        setRunning(true);
        running.scrollIntoView({ block: "nearest" });
        const ending = await run(data).catch(() => ({ error: form.dataset.failed }));
        setRunning(false);
        failure.hidden = !ending.error;
        failure.textContent = ending.error ?? "";
        if (ending.html) show(ending.html);
        body.focus({ preventScroll: true });
        scrollTo(0, 0);
        body.querySelector(".errorlist")?.scrollIntoView({ block: "center" });
    });

    function setRunning(isRunning) {
        running.hidden = !isRunning;
        body.inert = isRunning;
        cancel.disabled = false;
        failure.hidden = true;
    }

    async function run(data) {
        const stream = new AbortController();
        cancel.onclick = () => stream.abort();
        try {
            return await send(data, stream.signal);
        } catch (error) {
            if (!stream.signal.aborted) throw error;
            // The tool may have finished first, so only the server can say how it ended.
            cancel.disabled = true;
            data.set("stop", "yes");
            return await send(data);
        }
    }

    async function send(data, signal) {
        const headers = { Accept: "application/x-ndjson" };
        const response = await fetch(location.href, { method: "POST", body: data, headers, signal });
        // A redirect is to the sign-in page. Going there would lose what was typed.
        if (response.redirected || response.status === 403) return { error: form.dataset.refused };
        if (!response.ok) throw new Error(response.statusText);
        const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
        let rest = "";
        for (;;) {
            const { value, done } = await reader.read();
            if (done) throw new Error("The stream was cut short.");
            const lines = (rest + value).split("\n");
            rest = lines.pop();
            for (const message of lines.map((line) => JSON.parse(line))) {
                if (!message.steps) return message;
                addSteps(message.steps);
            }
        }
    }

    function addSteps(lines) {
        for (const line of lines) {
            steps.appendChild(document.createElement("li")).textContent = line;
        }
        if (lines.length) steps.scrollTop = steps.scrollHeight;
    }

    function show(html) {
        // The server never sends a secret back, so its input is carried over.
        const secrets = [...body.querySelectorAll("#mcp-arguments [type=password]")];
        body.innerHTML = html;
        for (const { id, value } of secrets) document.getElementById(id).value = value;
        // An answer holds only for the arguments that were asked about.
        document.getElementById("mcp-arguments").inert = Boolean(body.querySelector("[name=asked]"));
        prepare();
        // So that a reload, or Back, finds a call that was stored.
        const call = document.getElementById("mcp-followed")?.dataset.call;
        history.replaceState(null, "", call ? `?call=${call}` : location.pathname);
    }

    // Looks at a stored call until it has ended or has a question, less often as time passes.
    async function follow(panel, pause = 500) {
        await new Promise((resolve) => setTimeout(resolve, pause));
        if (!panel.isConnected) return;
        // While the server restarts, this fails, and the next look will do as well.
        const fresh = document.hidden ? null : await look(panel.querySelector("a").href).catch(() => null);
        const waiting = fresh?.querySelector("#mcp-waiting-call");
        if (!panel.isConnected) return;
        if (fresh && !waiting && running.hidden) {
            const typed = document.getElementById("mcp-arguments");
            show(fresh.innerHTML);
            typed.inert = document.getElementById("mcp-arguments").inert;
            document.getElementById("mcp-arguments").replaceWith(typed);
            return;
        }
        if (waiting && !waiting.isEqualNode(panel)) panel.innerHTML = waiting.innerHTML;
        follow(panel, Math.min(pause * 1.2, 5000));
    }

    async function look(url) {
        const html = await (await fetch(url)).text();
        return new DOMParser().parseFromString(html, "text/html").getElementById(body.id);
    }

    function prepare() {
        const waiting = document.getElementById("mcp-waiting-call");
        if (waiting) follow(waiting);
        for (const canvas of body.querySelectorAll("canvas[data-image]")) {
            draw(canvas).catch(() => canvas.replaceWith(canvas.dataset.failed));
        }
        for (const button of body.querySelectorAll("[data-skeleton]")) {
            const input = button.closest(".mcp-field").querySelector("textarea");
            // It never replaces what was typed.
            const offer = () => (button.hidden = !["", "[]", "{}"].includes(input.value.trim()));
            input.addEventListener("input", offer);
            button.addEventListener("click", () => {
                input.value = button.dataset.skeleton;
                input.focus();
                offer();
            });
            offer();
        }
    }

    // On a canvas, because a strict Content-Security-Policy refuses data: and blob: images.
    async function draw(canvas) {
        const bytes = Uint8Array.from(atob(canvas.dataset.image), (byte) => byte.charCodeAt(0));
        const image = await createImageBitmap(new Blob([bytes]));
        canvas.width = image.width;
        canvas.height = image.height;
        canvas.getContext("2d").drawImage(image, 0, 0);
    }

    prepare();
}
