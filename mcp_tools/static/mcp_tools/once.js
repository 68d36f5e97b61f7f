"use strict";

// A token is shown only in the reply to the first click, which a second click would discard.
const PAUSE = 5000;
const sentAt = new WeakMap();

document.addEventListener("submit", (event) => {
    if (Date.now() - sentAt.get(event.target) < PAUSE) {
        event.preventDefault();
    } else {
        sentAt.set(event.target, Date.now());
    }
});
