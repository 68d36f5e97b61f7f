"use strict";

// Keeps the status and progress of each open call up to date.
addEventListener("DOMContentLoaded", () => {
    const PAUSE = 1500;
    // A page that someone is deciding on must stay as they read it.
    if (document.querySelector(".mcp-decision")) {
        return;
    }

    function show(shown, html) {
        const holder = document.createElement("template");
        holder.innerHTML = html; // The server has escaped it.
        const fresh = holder.content.firstElementChild;
        if (shown.closest(".mcp-stored") && fresh.dataset.status !== shown.dataset.status) {
            location.replace(location.pathname); // The rest of a call's own page depends on it.
        } else if (!fresh.isEqualNode(shown)) {
            shown.replaceWith(fresh);
        }
    }

    async function refresh() {
        const open = [...document.querySelectorAll('.mcp-state:not([data-url=""])')];
        if (open.length === 0) {
            return;
        }
        if (!document.hidden) {
            const query = new URLSearchParams(open.map((each) => ["id", each.dataset.call]));
            // While the server restarts, this fails, and the next look will do as well.
            const reply = await fetch(`${open[0].dataset.url}?${query}`).catch(() => null);
            if (reply?.redirected || reply?.status === 403) {
                return; // The user is no longer signed in, or no longer allowed.
            }
            const states = reply?.ok ? await reply.json() : {};
            for (const shown of open.filter((each) => each.dataset.call in states)) {
                show(shown, states[shown.dataset.call]);
            }
        }
        setTimeout(refresh, PAUSE);
    }

    setTimeout(refresh, PAUSE);
});
