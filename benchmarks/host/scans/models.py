from typing import ClassVar

from django.db import models


class Document(models.Model):
    file = models.FileField()

    objects: ClassVar[models.Manager["Document"]] = models.Manager()

    def __str__(self) -> str:
        return str(self.file)
