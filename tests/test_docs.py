import os
import re

import pytest

from mcp_tools.conf import Settings
from tests.support.docs import PAGES
from tests.support.forks import run_python
from tests.support.sites import ROOT


@pytest.mark.install
def test_the_demo_and_every_python_example_work(tmp_path):
    options = ["--ds=project.settings", "--migrations", "--noconftest", "-p", "no:cacheprovider"]
    # The other plugins load slowly.
    options += ["--disable-plugin-autoload", "-p", "django", "-p", "mcp_tools"]
    files = ["tests/demo/check_examples.py", "tests/demo/check_existing_site.py"]
    env = {**os.environ, "DEMO_DATA": str(tmp_path)}
    run_python("-m", "pytest", *options, *files, cwd=ROOT, env=env)


def test_every_setting_and_check_is_documented():
    def documented(page, pattern):
        return set(re.findall(rf"^\| `{pattern}`", (ROOT / "docs" / page).read_text(), re.M))

    assert documented("settings.md", r"(\w+)") == set(Settings.model_fields)
    source = "".join(path.read_text() for path in (ROOT / "mcp_tools").rglob("*.py"))
    in_code = re.findall(r'[".]([EW]\d{3})"', source)
    assert documented("checks.md", r"mcp_tools\.(\w+)") == set(in_code)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == set(PAGES) - {"README.md", "docs/index.md"}
