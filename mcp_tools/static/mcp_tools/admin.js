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

// A switch reloads the list of tools, which is then put back where it was in the window.
{
    const key = "mcp_tools.list_top";
    const listTop = () => document.getElementById("result_list")?.getBoundingClientRect().top;
    for (const button of document.querySelectorAll(".mcp-switch")) {
        button.addEventListener("click", () => sessionStorage.setItem(key, listTop()));
    }
    const before = sessionStorage.getItem(key);
    sessionStorage.removeItem(key);
    if (before !== null) {
        addEventListener("load", () => scrollBy(0, listTop() - before));
    }
}
