"""The real checkpoint that some experiments use beside their own model."""

from tokattn.errors import UserError
from tokattn.model.source import Source, find
from tokattn.runner.request import Request


def fetch(name: str | None, request: Request) -> tuple[Source | None, str | None]:
    """Its weights on this machine, or else the reason. One that the user named must be had."""
    if name is None:
        return None, "checkpoint=null"
    try:
        source = find(name).downloaded()
        if not source.weight_files():
            raise UserError(f"checkpoint={name} has random weights: name a hub id or a folder")
    except UserError as error:
        if request.set_by_user("checkpoint"):
            raise
        return None, str(error)
    return source, None
