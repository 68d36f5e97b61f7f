from typing import Any

from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.views.generic import CreateView, DeleteView, DetailView, ListView, UpdateView

from benchmarks.host import urls
from benchmarks.host.models import Product
from benchmarks.workload import ROWS


def view(kind: Any, template: str, **options: Any) -> Any:
    name = f"shopfront/{template}.html"
    return login_required(kind.as_view(model=Product, template_name=name, **options))


def long_table(request: HttpRequest, kilobytes: int) -> HttpResponse:
    row = '<tr><td><a href="/products/12345/">Product 12345</a></td><td>In stock</td></tr>\n'
    return HttpResponse(f"<main><table>{row * (kilobytes * 1_000 // len(row))}</table></main>")


rows = view(ListView, "list", ordering="id", paginate_by=ROWS)
fields = ["name", "stock"]
urlpatterns = [
    path("products/", rows, name="product-list"),
    path("products/add/", view(CreateView, "form", fields=fields), name="product-add"),
    path("products/<int:pk>/", view(DetailView, "detail"), name="product-detail"),
    path("products/<int:pk>/edit/", view(UpdateView, "form", fields=fields), name="product-edit"),
    path("products/<int:pk>/delete/", view(DeleteView, "delete"), name="product-delete"),
    path("long/<int:kilobytes>/", long_table, name="product-table"),
    *urls.urlpatterns,
]
