"""Create the tables, the products and a user. Prints the user's token."""

import django
from django.core.management import call_command

from benchmarks.workload import PRODUCTS


def main() -> None:
    from django.contrib.auth.models import User

    from benchmarks.host.models import Product

    call_command("migrate", run_syncdb=True, verbosity=0)
    Product.objects.bulk_create(Product(**fields) for fields in PRODUCTS)
    User.objects.create_user("agent")
    call_command("mcp", "token", "agent")


if __name__ == "__main__":
    django.setup()
    main()
