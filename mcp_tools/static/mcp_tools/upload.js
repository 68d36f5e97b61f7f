// The page behind an upload's link. It sends the file to its own address, as curl would.
"use strict";
{
    const [drop, progress, problem, done] = ["drop", "progress", "problem", "done"].map(
        (id) => document.getElementById(id),
    );
    const input = drop.querySelector("input");
    const words = input.dataset;

    const show = (...shown) => {
        for (const part of [drop, progress, problem, done]) {
            part.hidden = !shown.includes(part);
        }
    };

    const refuse = (message) => {
        problem.textContent = message;
        input.value = "";
        show(drop, problem);
    };

    const send = ([file, ...others]) => {
        if (!file || drop.hidden) {
            return;
        }
        if (others.length || file.size > Number(words.maxSize)) {
            return refuse(others.length ? words.tooMany : words.tooLarge);
        }
        const request = new XMLHttpRequest(); // fetch() reports no progress.
        request.open("PUT", `?${new URLSearchParams({name: file.name})}`);
        request.responseType = "json";
        request.upload.onprogress = ({loaded, total}) => (progress.value = loaded / (total || 1));
        request.onloadend = () => {
            if (request.status !== 201) {
                // A proxy in front of the site may have a lower limit, and a page of its own.
                const fallback = request.status === 413 ? words.tooLarge : words.failed;
                return refuse(request.response?.error ?? fallback);
            }
            done.querySelector("bdi").textContent = request.response.name;
            show(done);
        };
        progress.value = 0;
        show(progress);
        request.send(file);
    };

    input.addEventListener("change", () => send(input.files));
    // On the whole page, as a browser leaves it to show a file that is dropped beside the box.
    for (const type of ["dragover", "dragleave", "drop"]) {
        document.addEventListener(type, (event) => {
            event.preventDefault();
            drop.classList.toggle("over", type === "dragover");
        });
    }
    document.addEventListener("drop", (event) => send(event.dataTransfer.files));
    document.getElementById("no-script").remove();
    show(drop);
}
