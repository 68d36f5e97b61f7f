"""A site with the stock user model, and an admin that uses much of what Django offers."""

from tests.site.settings import *  # noqa: F403
from tests.site.settings import DATABASES, INSTALLED_APPS, MIDDLEWARE

AUTH_USER_MODEL = "auth.User"
ROOT_URLCONF = "tests.modeladmin.urls"
INSTALLED_APPS = [app for app in INSTALLED_APPS if not app.startswith("tests.")]
INSTALLED_APPS += ["rest_framework.authtoken", "tests.modeladmin.library"]
MIDDLEWARE = [*MIDDLEWARE, "tests.modeladmin.library.middleware.branches"]
if DATABASES["default"]["ENGINE"].endswith("postgresql"):  # The suite that runs this has its own.
    DATABASES["default"]["TEST"] = {"NAME": "test_modeladmin"}
