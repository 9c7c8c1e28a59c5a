"""Downloads from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

LONGEST_WAIT_S = 24 * 3600


def snapshot(hub_id: str, patterns: Sequence[str]) -> Path:
    """The folder in the hub's cache that holds these files of a repository."""
    import huggingface_hub
    from huggingface_hub import constants

    # Some mirrors ask for a timeout of years, which overflows when the hub's client opens a connection.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_S)
    return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=list(patterns)))
