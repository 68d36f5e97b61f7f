"""The shop's REST API, as it might have been before anyone thought of agents."""

from rest_framework import filters, pagination, permissions, serializers, viewsets

from project.shop.models import Product


class ProductSerializer(serializers.ModelSerializer[Product]):
    class Meta:
        model = Product
        fields = ["id", "sku", "name", "category", "price", "stock"]


class Pages(pagination.PageNumberPagination):
    page_size = 10


class ProductViewSet(viewsets.ModelViewSet[Product]):
    """What the shop sells, with prices and stock."""

    queryset = Product.objects.all()
    serializer_class = ProductSerializer
    permission_classes = [permissions.DjangoModelPermissions]
    pagination_class = Pages
    filter_backends = [filters.SearchFilter, filters.OrderingFilter]
    search_fields = ["name", "sku", "category"]
