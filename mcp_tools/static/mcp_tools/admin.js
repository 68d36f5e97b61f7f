"use strict";

for (const button of document.querySelectorAll(".mcp-copyable button")) {
    const label = button.textContent;
    button.hidden = !navigator.clipboard; // Browsers offer it only on HTTPS and localhost.
    button.addEventListener("click", async () => {
        await navigator.clipboard.writeText(button.previousElementSibling.textContent);
        button.textContent = button.dataset.copied;
        setTimeout(() => (button.textContent = label), 2000);
    });
}

// Drawn on a canvas, because a strict Content-Security-Policy refuses data: and blob: images.
for (const canvas of document.querySelectorAll("canvas[data-image]")) {
    draw(canvas).catch(() => canvas.replaceWith(canvas.dataset.failed));
}

async function draw(canvas) {
    const bytes = Uint8Array.from(atob(canvas.dataset.image), (byte) => byte.charCodeAt(0));
    const image = await createImageBitmap(new Blob([bytes]));
    canvas.width = image.width;
    canvas.height = image.height;
    canvas.getContext("2d").drawImage(image, 0, 0);
}
