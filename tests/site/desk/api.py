"""A small multi-tenant REST API that knows nothing of MCP."""

import django_filters
from django_filters.rest_framework import DjangoFilterBackend
from rest_framework import filters, pagination, permissions, routers, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from tests.site.desk.models import Tag, Ticket


class TicketSerializer(serializers.ModelSerializer):
    owner = serializers.HiddenField(default=serializers.CurrentUserDefault())

    class Meta:
        model = Ticket
        fields = [
            *("id", "team", "owner", "title", "priority"),
            *("closed", "due", "project", "tags", "attachment"),
        ]
        read_only_fields = ["team", "closed"]


class RenameSerializer(serializers.Serializer):
    prefix = serializers.CharField(max_length=5)


class TeamFilter(filters.BaseFilterBackend):
    """All that keeps the teams apart."""

    def filter_queryset(self, request, queryset, view):
        return queryset.filter(team=request.user.team)


class TicketFilter(django_filters.FilterSet):
    due_after = django_filters.DateFilter("due", "gte")
    ids = django_filters.BaseInFilter("id")

    class Meta:
        model = Ticket
        fields = ["priority", "closed"]


class OwnerMayWrite(permissions.IsAuthenticated):
    def has_object_permission(self, request, view, ticket):
        return request.method in permissions.SAFE_METHODS or ticket.owner == request.user


class Pairs(pagination.PageNumberPagination):
    page_size = 2


class TicketViewSet(viewsets.ModelViewSet):
    """The team's tickets."""

    queryset = Ticket.objects.all()
    serializer_class = TicketSerializer
    permission_classes = [OwnerMayWrite]
    filter_backends = [TeamFilter, DjangoFilterBackend, filters.SearchFilter]
    filterset_class = TicketFilter
    search_fields = ["title"]
    pagination_class = Pairs

    def perform_create(self, serializer):
        serializer.save(team=self.request.user.team)

    @action(detail=True, methods=["post"], permission_classes=[permissions.IsAdminUser])
    def close(self, request, pk=None):
        """Close a ticket."""
        ticket = self.get_object()
        ticket.closed = True
        ticket.save()
        return Response(self.get_serializer(ticket).data)

    @action(detail=True, methods=["post"], serializer_class=RenameSerializer)
    def rename(self, request, pk=None):
        ticket, body = self.get_object(), self.get_serializer(data=request.data)
        body.is_valid(raise_exception=True)
        ticket.title = body.validated_data["prefix"] + ticket.title
        ticket.save()
        return Response(TicketSerializer(ticket).data)

    @action(detail=False)
    def urgent(self, request):
        tickets = self.filter_queryset(self.get_queryset()).filter(priority=2)
        page = self.paginate_queryset(tickets)
        return self.get_paginated_response(self.get_serializer(page, many=True).data)


class InProject(permissions.BasePermission):
    def has_permission(self, request, view):
        return request.user.project_set.filter(pk=view.kwargs.get("project_pk")).exists()


class ProjectTicketViewSet(viewsets.ReadOnlyModelViewSet):
    serializer_class = TicketSerializer
    permission_classes = [InProject]
    filter_backends = [DjangoFilterBackend]
    filterset_fields = ["closed"]

    def get_queryset(self):
        return Ticket.objects.filter(project=self.kwargs["project_pk"], team=self.request.user.team)


class TagSerializer(serializers.ModelSerializer):
    class Meta:
        model = Tag
        fields = ["name"]


class TagViewSet(viewsets.ModelViewSet):
    queryset = Tag.objects.all()
    serializer_class = TagSerializer
    lookup_field = "name"


router = routers.DefaultRouter()
router.register("tickets", TicketViewSet)
router.register(r"projects/(?P<project_pk>\d+)/tickets", ProjectTicketViewSet, "project-ticket")
router.register("tags", TagViewSet)
