"""Shows a tool's view as a chat would. chat.js is the page's side of it."""

import subprocess
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
# What the specification has a host enforce, for a view that declares no policy of its own.
DEFAULT_POLICY = (
    "default-src 'none'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; media-src 'self' data:; connect-src 'none'"
)
EVERYTHING = ("downloadFile", "message", "openLinks", "serverTools", "updateModelContext")
PAGE = """<!doctype html><link rel="icon" href="data:,">
<style>body { margin: 0 } iframe { display: block; width: 100%; border: 0 }</style>
<body><script type="module" src="/chat/script"></script>"""


@cache
def script():
    command = [HERE / "node_modules/.bin/esbuild", HERE / "chat.js", "--bundle", "--format=esm"]
    return subprocess.check_output([*command, "--minify", "--log-level=error"], text=True)


class Chat:
    def __init__(self, page, url, token):
        self.page, self.view, self.strays = page, page.frame_locator("iframe"), []
        self._files = {
            f"{url}/chat/": {"body": PAGE, "content_type": "text/html"},
            f"{url}/chat/script": {"body": script(), "content_type": "text/javascript"},
        }
        self._url, self._views = url, {}
        page.route(lambda address: address != f"{url}/mcp", self._serve)
        page.goto(f"{url}/chat/")
        page.evaluate("connect", token)

    def show(self, tool, /, *, theme="light", offers=EVERYTHING, drops_meta=False, **arguments):
        """Call a tool and show its view. Gives the result."""
        if tool not in self._views:  # A host may keep a view for many calls.
            self._views[tool] = self.page.evaluate("readView", tool)
        view = self._views[tool]
        assert "csp" not in view.get("_meta", {}).get("ui", {})
        self._files[f"{self._url}/chat/view"] = {
            "body": view["text"],
            "content_type": "text/html; charset=utf-8",
            "headers": {"Content-Security-Policy": DEFAULT_POLICY},
        }
        options = {
            "name": tool,
            "args": arguments,
            "capabilities": {name: {} for name in offers},
            "hostContext": {"theme": theme, "locale": "en-US"},
            "dropsMeta": drops_meta,
        }
        return self.page.evaluate("show", options)

    def asked(self, kind):
        """Waits for the view to ask this of the host, and gives the request's parameters."""
        find = "kind => asked.findLast(([each]) => each === kind)?.[1]"
        found = self.page.wait_for_function(find, arg=kind).json_value()
        self.page.evaluate("kind => { asked = asked.filter(([each]) => each !== kind) }", kind)
        return found

    def photograph(self, path):
        """Once the frame has the height that the view asked for."""
        self.view.locator("body").evaluate(
            """() => new Promise((resolve) => {
                let steady = 0;
                const look = () => {
                    const { height } = document.documentElement.getBoundingClientRect();
                    steady = innerHeight === Math.ceil(height) ? steady + 1 : 0;
                    steady > 5 ? resolve() : requestAnimationFrame(look);
                };
                look();
            })"""
        )
        self.page.locator("iframe").screenshot(path=path)

    def _serve(self, route):
        if file := self._files.get(route.request.url):
            route.fulfill(**file)
        else:
            self.strays.append(route.request.url)
            route.abort()
