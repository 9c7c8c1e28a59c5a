import socket

from httpcore2 import SyncBackend
from huggingface_hub import constants

from tokattn import hub


def test_a_mirrors_timeout_of_years_still_connects(monkeypatch, tmp_path):
    def download(*_, **__):
        SyncBackend().connect_tcp(*server.getsockname(), timeout=constants.HF_HUB_ETAG_TIMEOUT).close()
        return tmp_path

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert hub.snapshot("owner/name", ["config.json"]) == tmp_path
