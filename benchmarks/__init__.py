"""Benchmarks. Run `python -m benchmarks --help` from the repository's root.

sections/ holds what is measured, host/ the Django project that serves our side, and peers/ the
same tools written for each other server. All load is bounded and goes to 127.0.0.1.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
