import pytest

from mcp_tools.oauth import TOOLKIT_SETTINGS
from tests.clients.model import Model
from tests.clients.programs import SERVER
from tests.oauth.conftest import AUTHENTICATORS

SETTINGS = {
    "ROOT_URLCONF": "tests.clients.urls",
    "MCP_TOOLS": AUTHENTICATORS,
    "OAUTH2_PROVIDER": {
        **TOOLKIT_SETTINGS,
        "CIMD_METADATA_FETCHER": "tests.clients.documents.Documents",
    },
}


@pytest.fixture
def site(sites):
    with sites(**SETTINGS) as site:
        site.sql("INSERT INTO desk_note (text) VALUES ('Buy milk')")
        yield site


@pytest.fixture
def url(site):
    return f"{site.serve().url}/mcp"


@pytest.fixture
def program(kind, tmp_path):
    """A client of the `kind` that the test names, which knows of no server yet."""
    with Model() as model:
        yield kind(tmp_path, model)


@pytest.fixture
def client(program, sites, site, url):
    """The same, set up from what `manage.py mcp config` prints."""
    options = ["--url", url, "--token", sites.tokens["clerk"], "--registry", SERVER]
    program.paste(site.manage("mcp", "config", program.key, *options))
    return program
