import uuid

from django.contrib.auth.models import AbstractBaseUser, BaseUserManager, Permission
from django.contrib.auth.models import PermissionsMixin as Permissions
from django.db import models


class Members(BaseUserManager):
    def make(self, name, *codenames, **fields):
        member = self.model(email=f"{name}@example.com", **fields)
        member.set_password(name)
        member.save()
        if codenames:
            member.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        return member


class Member(AbstractBaseUser, Permissions):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)
    team = models.CharField(max_length=20, default="red")
    is_staff = models.BooleanField(default=False)
    is_active = models.BooleanField(default=True)

    objects = Members()
    USERNAME_FIELD = "email"


class Note(models.Model):
    text = models.CharField(max_length=200)

    def __str__(self):
        return self.text


class Tag(models.Model):
    name = models.SlugField(unique=True)

    class Meta:
        ordering = ["name"]

    def __str__(self):
        return self.name


class Project(models.Model):
    name = models.CharField(max_length=40)
    lead = models.ForeignKey(Member, models.SET_NULL, null=True, blank=True)

    def __str__(self):
        return f"{self.name} ({self.lead})"


class Ticket(models.Model):
    class Priority(models.IntegerChoices):
        LOW = 1, "Can wait"
        HIGH = 2, "Urgent"

    team = models.CharField(max_length=20)
    owner = models.ForeignKey(Member, models.CASCADE)
    title = models.CharField(max_length=60, help_text="One line.")
    priority = models.IntegerField(choices=Priority, default=Priority.LOW)
    closed = models.BooleanField(default=False)
    due = models.DateField(null=True, blank=True)
    project = models.ForeignKey(Project, models.PROTECT, null=True, blank=True)
    tags = models.ManyToManyField(Tag, blank=True)
    attachment = models.FileField(blank=True)

    class Meta:
        ordering = ["id"]

    def __str__(self):
        return self.title
