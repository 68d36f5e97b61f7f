from django.db import models
from wagtail import blocks
from wagtail.api import APIField
from wagtail.fields import RichTextField, StreamField
from wagtail.images.api.fields import ImageRenditionField
from wagtail.models import DraftStateMixin, Page, RevisionMixin, WorkflowMixin
from wagtail.snippets.models import register_snippet


class Article(Page):
    intro = RichTextField(blank=True)
    body = StreamField(
        [("heading", blocks.CharBlock()), ("paragraph", blocks.RichTextBlock())], blank=True
    )
    picture = models.ForeignKey("wagtailimages.Image", models.SET_NULL, null=True, blank=True)

    content_panels = [*Page.content_panels, "intro", "body", "picture"]
    api_fields = [
        APIField("intro", writable=True),
        APIField("body", writable=True),
        APIField("thumbnail", serializer=ImageRenditionField("fill-8x8", source="picture")),
    ]


class Event(Page):
    venue = models.CharField(max_length=40, blank=True)

    content_panels = [*Page.content_panels, "venue"]
    api_fields = [APIField("venue", writable=True)]


@register_snippet
class Feed(WorkflowMixin, DraftStateMixin, RevisionMixin, models.Model):
    """Its author has put a secret in the API."""

    name = models.CharField(max_length=40)
    api_key = models.CharField(max_length=40)

    api_fields = [APIField("name", writable=True), APIField("api_key")]

    def __str__(self):
        return self.name
