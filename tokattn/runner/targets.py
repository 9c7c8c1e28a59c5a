"""The setting `target`: the GPU that it names, and the settings that mean nothing beside it."""

from tokattn import configs
from tokattn.errors import UserError, require_choice
from tokattn.runner.request import Request
from tokattn.theory.hardware import Hardware

NEED_A_RUN = ("timing", "profile", "processes", "checkpoint", "max_measured_flops", "hourly_price_usd")


def hardware_of(request: Request) -> Hardware | None:
    """A target is a hardware file, built in or the user's, that has a `gpu` block."""
    if request.target is None:
        return None
    folders = request.config_folders
    files = {name: configs.read("hardware", name, folders) for name in configs.options("hardware", folders)}
    if not isinstance(request.target, str):
        raise UserError("target takes one GPU's name: for several, run with -m target=h100,t4")
    if request.target in files and not files[request.target].get("gpu"):
        raise UserError(
            f"target={request.target} needs an NVIDIA GPU's file with a gpu block, as h100.yaml has"
        )
    require_choice("target", request.target, [name for name in files if files[name].get("gpu")])
    if idle := request.set_by_user(*NEED_A_RUN):
        raise UserError(f"{idle[0]} has no effect with a target, since nothing is run: leave it out")
    if request.settings.limits.isolate is False:
        raise UserError("a target is compiled for in a worker process: drop limits.isolate=false")
    return Hardware.of(files[request.target])
