"""Create the tables, the products and a signed-in user. Prints the user's token."""

import django
from django.core.management import call_command

from benchmarks.workload import PRODUCTS, SESSION_KEY


def main() -> None:
    from django.contrib.auth.models import Permission, User
    from django.contrib.sessions.models import Session
    from django.test import Client

    from benchmarks.host.models import Product

    call_command("migrate", run_syncdb=True, verbosity=0)
    Product.objects.bulk_create(Product(**fields) for fields in PRODUCTS)
    user = User.objects.create_user("agent", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(content_type__app_label="host"))
    Client().force_login(user)
    Session.objects.update(session_key=SESSION_KEY)
    call_command("mcp", "token", "agent")


if __name__ == "__main__":
    django.setup()
    main()
