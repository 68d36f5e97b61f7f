from django.urls import path

from benchmarks.host import urls as host
from benchmarks.host.backoffice.admin import site

urlpatterns = [*host.urlpatterns, path("backoffice/", site.urls)]
