"""A browser with no scripts: it reads the admin's HTML, and posts the form that it finds there."""

import re
from html.parser import HTMLParser

from django.test import Client


class Form(HTMLParser):
    """The values that a page's controls start with."""

    def __init__(self, html):
        super().__init__()
        self.values, self.controls = {}, set()
        self._select = self._area = None
        self.feed(html[html.index('id="content"') :])

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        name, kind = attributes.get("name"), attributes.get("type")
        if tag in ("input", "select", "textarea") and name and "__prefix__" not in name:
            self.controls.add(name)
            if tag == "select":
                self._select = (name, "multiple" in attributes)
            elif tag == "textarea":
                self._area, self.values[name] = name, [""]
            elif kind in ("checkbox", "radio"):
                if "checked" in attributes:
                    self.values.setdefault(name, []).append(attributes.get("value", "on"))
            elif kind not in ("submit", "file"):
                self.values.setdefault(name, []).append(attributes.get("value", ""))
        elif tag == "option" and self._select:
            name, is_multiple = self._select
            if is_multiple and "selected" in attributes:
                self.values.setdefault(name, []).append(attributes["value"])
            elif not is_multiple and ("selected" in attributes or name not in self.values):
                self.values[name] = [attributes["value"]]

    def handle_endtag(self, tag):
        self._area = None
        if tag == "select":
            self._select = None

    def handle_data(self, data):
        if self._area:
            self.values[self._area] = [data.removeprefix("\n")]


class Browser:
    """Each method gives what was found or done, or None if the admin refused."""

    def __init__(self, user):
        self.client, self._pages = Client(), {}
        self.client.force_login(user)

    def open(self, url):
        """Each page is drawn once, as every write is rolled back before the next."""
        if url not in self._pages:
            response = self.client.get(url)
            self._pages[url] = response.content.decode() if response.status_code == 200 else None
        return self._pages[url]

    def list(self, url):
        html = self.open(url)
        return html and re.findall(r'<th class="field-[^>]*><a href="[^"]*/([^/]+)/change/', html)

    def submit(self, url, typed):
        if not (html := self.open(url)) or not typed.keys() <= (form := Form(html)).controls:
            return None
        return self._done(self.client.post(url, form.values | typed))

    def act(self, url, action, ids, typed):
        if not (html := self.open(url)) or f'<option value="{action}"' not in html:
            return None
        if not all(f'name="_selected_action" value="{each}"' in html for each in ids):
            return None
        data = {"action": action, "_selected_action": ids, **typed}
        response = self.client.post(url, {**data, "index": 0})
        if b'name="post"' in response.content:
            response = self.client.post(url, {**data, "post": "yes"})
        return self._done(response)

    def _done(self, response):
        return response.status_code == 302 or response.has_header("Content-Disposition") or None
