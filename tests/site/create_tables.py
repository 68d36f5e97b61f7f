"""Creates the tables that are missing, without running any migration."""

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command

if __name__ == "__main__":
    django.setup()
    settings.MIGRATION_MODULES = {app.label: None for app in apps.get_app_configs()}
    call_command("migrate", run_syncdb=True, verbosity=0)
