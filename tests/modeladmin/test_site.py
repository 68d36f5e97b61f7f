from tests.support.forks import run_python
from tests.support.sites import ROOT


def test_the_admin_as_tools():
    """The checks need their own apps and user model, and so their own process."""
    options = ["--ds=tests.modeladmin.settings", "-p", "no:cacheprovider"]
    options += ["--disable-plugin-autoload", "-p", "pytest_django.plugin"]  # The rest load slowly.
    checks = ["--confcutdir=tests/modeladmin/checks", "-o", "python_files=check_*.py"]
    run_python("-m", "pytest", *options, *checks, "tests/modeladmin/checks", cwd=ROOT)
