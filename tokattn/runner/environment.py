"""The software that a run was made with."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
from pathlib import Path

LIBRARIES = ("tokattn", "jax", "jaxlib", "flax", "numpy")


def versions() -> dict[str, str]:
    found = {name: list(importlib.metadata.distributions(name=name)) for name in LIBRARIES}
    return {"python": platform.python_version()} | {
        name: each[0].version for name, each in found.items() if each
    }


def commit() -> str | None:
    """tokattn's own commit, from its checkout or from the git URL that it was installed from."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    for distribution in importlib.metadata.distributions(name="tokattn"):
        return (
            json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
        )
    return None
