"""Makes the schemas, and in each the same users under the same ids. Prints their tokens."""

import json

import django
from django.core.management import call_command
from django.db import connection

if __name__ == "__main__":
    django.setup()
    from django.contrib.auth.models import User
    from django_tenants.utils import tenant_context

    from mcp_tools.models import AccessToken
    from tests.tenants.customers.models import Customer, Domain

    options = {"run_syncdb": True, "skip_checks": True, "verbosity": 0}
    call_command("migrate_schemas", shared=True, **options)
    tokens = {}
    for name in ("public", "north", "south"):
        customer = Customer.objects.create(schema_name=name, kind=name)
        Domain.objects.create(tenant=customer, domain=f"{name}.localhost")
        if name != "public":
            connection.cursor().execute(f"CREATE SCHEMA {name}")
            call_command("migrate_schemas", schema_name=name, **options)
            connection.set_schema_to_public()
        with tenant_context(customer):
            for username in {"ann", "bob"} - set(User.objects.values_list("username", flat=True)):
                id = 1 if username == "ann" else 2
                User.objects.create_superuser(username, id=id, password=username)
            if name != "public":
                tokens[name] = AccessToken.objects.issue(User.objects.get(username="ann"))[1]
    print(json.dumps(tokens))
