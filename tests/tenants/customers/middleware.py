from django.db import connection

from tests.tenants.customers.models import Customer


def tenant_of_user(get_response):
    """As a site with one address does. A user's first name stands for their membership."""

    def middleware(request):
        name = getattr(request.user, "first_name", "")
        connection.set_schema_to_public()
        if name:
            connection.set_tenant(Customer.objects.get(schema_name=name))
        return get_response(request)

    return middleware
