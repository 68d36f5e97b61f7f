"""Secrets as real sites keep them. conftest.py installs these for its tests."""

# ruff: noqa: DJ008

import uuid

from django.db import models


class Base(models.Model):
    class Meta:
        abstract = True
        app_label = "secrets"


class EncryptedText(models.TextField):
    def get_prep_value(self, value):
        return value and value[::-1]

    def from_db_value(self, value, expression, connection):
        return value and value[::-1]


class Gateway(Base):
    host = models.CharField(max_length=50, default="pay.example")
    api_key = models.CharField(max_length=80, blank=True)
    credentials = models.JSONField(default=dict, blank=True)
    account = EncryptedText(blank=True)
    pin = models.CharField(max_length=20, blank=True)
    sort_key = models.CharField(max_length=20, default="by-date")
    token_count = models.IntegerField(default=123456)
    token_url = models.URLField(default="https://pay.example/token")
    authorization = models.CharField(max_length=20, choices=[("granted", "Yes")], default="granted")
    secret_santa = models.CharField(max_length=20, blank=True)


class ShareLink(Base):
    uuid = models.UUIDField(default=uuid.uuid4)
    gateway = models.ForeignKey(Gateway, models.CASCADE)

    def __str__(self):
        return f"Link {self.uuid}"


class Webhook(Base):
    url = models.URLField()
    headers = models.JSONField(default=dict)


class AccessKey(Base):
    key = models.CharField(max_length=40, primary_key=True)


class Use(Base):
    by = models.ForeignKey(AccessKey, models.CASCADE)


class Setting(Base):
    key = models.CharField(max_length=40)
    value = models.TextField()


MODELS = [Gateway, ShareLink, Webhook, AccessKey, Use, Setting]
