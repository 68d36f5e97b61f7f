"""Models for other packages' admins. The app is installed only for test_packages.py."""

from django import forms
from django.db import models
from django_fsm import FSMField, transition
from safedelete.models import SafeDeleteModel


class RejectionForm(forms.Form):
    reason = forms.CharField(max_length=10)


class Post(models.Model):
    title = models.CharField(max_length=40)
    note = models.TextField(blank=True)
    state = FSMField(default="draft", protected=True)

    def __str__(self):
        return self.title

    @transition(state, "draft", "published", custom={"label": "Put it live"})
    def publish(self):
        pass

    @transition(state, "draft", "rejected", custom={"form": RejectionForm})
    def reject(self, reason):
        self.note = reason

    @transition(state, "draft", "pinned", permission=lambda post, user: user.is_superuser)
    def pin(self):
        pass

    @transition(state, "draft", "printed")
    def print(self):
        raise OSError("The printer is down")


class Sketch(SafeDeleteModel):
    title = models.CharField(max_length=40)

    def __str__(self):
        return self.title
