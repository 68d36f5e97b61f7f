import os

import pytest

from tests.clients.programs import Codex

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("kind", [Codex])
def test_nothing_starts_beside_a_network(program, tmp_path, monkeypatch):
    ip = tmp_path / "ip"
    ip.write_text("""#!/bin/sh\necho '[{"ifname": "lo"}, {"ifname": "eth0"}]'\n""")
    ip.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(RuntimeError, match="make test-clients"):
        program.run("touch", tmp_path / "started")
    assert not (tmp_path / "started").exists()
