from auditlog.registry import auditlog
from django.db import models
from simple_history.models import HistoricalRecords


@auditlog.register()
class Page(models.Model):
    title = models.CharField(max_length=40)
    history = HistoricalRecords()

    def __str__(self):
        return self.title
