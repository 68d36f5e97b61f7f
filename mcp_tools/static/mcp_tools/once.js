"use strict";

// Makes a double click, quick or slow, do what one click does. It is not deferred, as it has to
// be listening by the time that a button can be clicked.
{
    // The quick one sends a form twice, and a token is shown only in the reply to the first.
    const PATIENCE = 5000;
    const sentAt = new WeakMap();

    document.addEventListener("submit", (event) => {
        const sender = event.submitter ?? event.target;
        if (Date.now() - sentAt.get(sender) < PATIENCE) {
            event.preventDefault();
        } else {
            sentAt.set(sender, Date.now());
        }
    });

    // The slow one lands on the next page, where another button may now be under the pointer.
    const KEY = "mcp_tools.last_click";
    const SETTLING = 1000; // Milliseconds from when that page appears.
    const NEAR = 8; // Pixels. A key's click is always at 0, 0, so a held key is covered too.
    const first = JSON.parse(sessionStorage.getItem(KEY));
    let ledHere = first !== null && Math.abs(performance.timeOrigin - first.at) < 500;
    let settledAt = Infinity;
    sessionStorage.removeItem(KEY);
    addEventListener("DOMContentLoaded", () => (settledAt = Date.now() + SETTLING));

    function onClick(event) {
        const click = { x: event.clientX, y: event.clientY, at: Date.now() };
        const isSecond =
            ledHere && click.at < settledAt && Math.hypot(click.x - first.x, click.y - first.y) < NEAR;
        if (isSecond && event.target.closest("button, input")?.type === "submit") {
            event.preventDefault();
            event.stopPropagation();
        } else {
            ledHere = false; // They have seen this page, so their next click is meant.
            sessionStorage.setItem(KEY, JSON.stringify(click));
        }
    }
    document.addEventListener("click", onClick, { capture: true });

    // Back must not bring up what was done already, as if it were still to do.
    addEventListener("pageshow", (event) => {
        // Ticks are restored by their place in the list, where other rows may be by then.
        document.getElementById("changelist-form")?.setAttribute("autocomplete", "off");
        const button = [...document.querySelectorAll("[type=submit]")].find((each) => sentAt.has(each));
        if (event.persisted && button?.form.elements.shown) {
            location.replace(location.href); // The browser kept the whole page, with its edits.
        }
    });
}
