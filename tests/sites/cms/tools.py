"""The manual's example, as it stands."""

from pathlib import Path

_PAGE = (Path(__file__).parents[3] / "docs/ninja.md").read_text()
exec(_PAGE.partition("### Wagtail")[2].partition("```python")[2].partition("```")[0])
