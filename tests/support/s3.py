from django.core.files.base import ContentFile
from storages.backends.s3 import S3Storage


class InMemoryS3(S3Storage):
    """It signs URLs as the real one does, and makes no connection."""

    objects = {}

    def _save(self, name, content):
        self.objects[name] = content.read()
        return name

    def _open(self, name, mode="rb"):
        return ContentFile(self.objects[name])

    def exists(self, name):
        return name in self.objects
