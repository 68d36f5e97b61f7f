import subprocess
import sys

from tests.support.sites import ROOT


def test_the_admin_as_tools():
    """The checks need their own apps and user model, and so their own process."""
    options = ["--ds=tests.modeladmin.settings", "--no-migrations", "-p", "no:cacheprovider"]
    options += ["--disable-plugin-autoload", "-p", "pytest_django.plugin"]  # The rest load slowly.
    checks = ["--confcutdir=tests/modeladmin/checks", "-o", "python_files=check_*.py"]
    command = [sys.executable, "-m", "pytest", *options, *checks, "tests/modeladmin/checks"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
