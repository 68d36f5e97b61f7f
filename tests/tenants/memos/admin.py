from django.contrib import admin

from tests.tenants.memos.models import Memo

admin.site.register(Memo)
