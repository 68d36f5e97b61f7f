"""The abstract models that the others are built on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar, cast

from django.db import Error, models, router, transaction
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools import tenants
from mcp_tools.database import in_turn, writing
from mcp_tools.database.rows import BATCH_SIZE, delete_batch, is_time_to_sweep, primary, sweep_again

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound="TenantModel")


def _queued(write: F) -> F:
    @wraps(write)
    def queued(self: Any, *args: Any, **kwargs: Any) -> Any:
        with in_turn(self.model if isinstance(self, models.QuerySet) else type(self)):
            return write(self, *args, **kwargs)

    return cast(F, queued)


class BaseQuerySet(models.QuerySet[Any]):
    bulk_create = _queued(models.QuerySet.bulk_create)
    delete = _queued(models.QuerySet.delete)
    update = _queued(models.QuerySet.update)
    update_or_create = _queued(models.QuerySet.update_or_create)


class BaseModel(models.Model):
    """Its writes wait their turn for SQLite's lock, so that no code which uses it need know."""

    objects: ClassVar[models.Manager[Self]] = BaseQuerySet.as_manager()

    class Meta:
        abstract = True

    save = _queued(models.Model.save)
    delete = _queued(models.Model.delete)


class TenantManager(models.Manager[M]):
    """Where tenants share a table, it gives only the active tenant's rows."""

    def get_queryset(self) -> models.QuerySet[M]:
        rows = BaseQuerySet(self.model, using=self._db)
        if not tenants.shares_tables():
            return rows
        # Rows from before the site had this column, or had tenants, name none.
        has_unowned = tenants.is_public() or self.model.shares_unowned_rows
        return rows.filter(tenant__in=[tenants.current(), *([""] if has_unowned else [])])


class TenantModel(BaseModel):
    """A row that belongs to the tenant in which it was made."""

    tenant = models.CharField(
        _("tenant"), max_length=63, blank=True, db_default="", default=tenants.current
    )

    objects: ClassVar[TenantManager[Self]] = TenantManager()
    shares_unowned_rows = False

    class Meta:
        abstract = True

    def in_own_tenant(self) -> AbstractContextManager[None]:
        """A row in a tenant's own table is that tenant's, even if the schema has been renamed."""
        return tenants.activated((tenants.shares_tables() and self.tenant) or tenants.active())

    @classmethod
    def of_every_tenant(cls) -> models.QuerySet[Self]:
        return BaseQuerySet(cls, using=router.db_for_write(cls))


class Expiring(BaseModel):
    """Rows that clean up after themselves: adding one now and then deletes some expired ones."""

    expires_at = models.DateTimeField(_("expires"), db_index=True)

    class Meta:
        abstract = True
        default_permissions = ()

    @classmethod
    def add(cls, lifetime: float, **fields: Any) -> Self:
        row = cls(expires_at=timezone.now() + timedelta(seconds=lifetime), **fields)
        row.save(force_insert=True)
        if is_time_to_sweep(cls):
            # Not inside a tool's transaction, where the locks on those rows would hold up others.
            transaction.on_commit(cls._sweep, router.db_for_write(cls))
        return row

    @classmethod
    def _sweep(cls) -> None:
        with suppress(Error), writing(cls, patience=0):  # The next sweep will do as well.
            if delete_batch(cls.expired()) == BATCH_SIZE:
                sweep_again(cls)

    @classmethod
    def live(cls) -> models.QuerySet[Self]:
        rows: models.QuerySet[Self] = primary(cls).filter(expires_at__gt=timezone.now())
        return rows

    @classmethod
    def expired(cls) -> models.QuerySet[Self]:
        rows: models.QuerySet[Self] = primary(cls).filter(expires_at__lte=timezone.now())
        return rows
