from django.db import models
from django_tenants.models import DomainMixin, TenantMixin


class Customer(TenantMixin):
    kind = models.CharField(max_length=20)

    auto_create_schema = False


class Domain(DomainMixin):
    pass
