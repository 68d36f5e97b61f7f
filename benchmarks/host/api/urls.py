from django.urls import include, path
from rest_framework.routers import SimpleRouter

from benchmarks.host import urls as host
from benchmarks.host.api.views import ProductViewSet

router = SimpleRouter()
router.register("products", ProductViewSet)

urlpatterns = [*host.urlpatterns, path("api/", include(router.urls))]
