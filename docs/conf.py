"""Sphinx's settings, for `make docs`.

The source folder is the repository's root, so that a relative link works both on the site and
wherever the Markdown files are read.
"""

from importlib.metadata import version as version_of

project = "django-mcp-tools"
release = version_of(project)

extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = [".*", "build", "tests"]  # Or Sphinx walks every environment's files.

myst_heading_anchors = 4  # The same anchors as GitHub's.
smartquotes = False  # They would make a dash of the -- in an option.

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_static_path = html_css_files = ["tables.css"]
