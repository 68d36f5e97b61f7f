"""The controllers of django-ninja-extra, in Wagtail's environment. Run by `make test-sites`."""

import pytest
from django.contrib.auth.models import Group, User
from django.urls import include, path
from ninja import Schema
from ninja.security import django_auth
from ninja_extra import ModelConfig, ModelControllerBase, NinjaExtraAPI, api_controller, route
from ninja_extra.permissions import IsAdminUser
from ninja_extra.searching import Searching, searching

from mcp_tools import Registry
from mcp_tools.ninja import register_ninja
from mcp_tools.testing import MCPClient


class Row(Schema):
    id: int


class Named(Schema):
    name: str


@api_controller("/staff")
class StaffController:
    @route.get("", response=list[Row])
    @searching(Searching, search_fields=["username", "password"])
    def index(self):
        return User.objects.all()


@api_controller("/teams", permissions=[IsAdminUser])
class TeamController(ModelControllerBase):
    model_config = ModelConfig(
        model=Group,
        create_schema=Named,
        update_schema=Named,
        patch_schema=Named,
        retrieve_schema=Row,
        allowed_routes=["create", "delete"],
    )

    @route.get("/all")
    def index(self):
        return []


api = NinjaExtraAPI(auth=django_auth, urls_namespace="extra")
api.register_controllers(StaffController, TeamController)
urlpatterns = [path("extra/", api.urls), path("", include("tests.sites.cms.urls"))]


@pytest.fixture
def registry(settings):
    settings.ROOT_URLCONF = __name__
    register_ninja(api, writes=True, registry=(registry := Registry("extra")))
    return registry


def test_names_are_the_same_at_each_start(registry):
    assert {*registry.tools} == {"index_staff", "index_team", "create_group", "delete_group"}


def test_permissions_hold_and_no_secret_is_searched(registry, db):
    mcp = MCPClient(user := User.objects.create_user("clerk"), registry=registry)
    assert mcp.call_tool("create_group", name="Night shift").is_error
    assert "A secret cannot" in mcp.call_tool("index_staff", search="md5").content[0].text
    user.is_staff = True
    assert not mcp.call_tool("create_group", name="Night shift").is_error
    assert Group.objects.filter(name="Night shift").count() == 1
