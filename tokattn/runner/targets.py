"""The setting `target`: the GPU that it names, and the settings that mean nothing beside it."""

from tokattn import configs
from tokattn.errors import UserError, require_choice
from tokattn.runner.request import Request
from tokattn.theory.hardware import Hardware

NEED_A_RUN = (
    "timing",
    "profile",
    "processes",
    "checkpoint",
    "max_measured_flops",
    "hourly_price_usd",
    "hardware",
)


def hardware_of(request: Request) -> Hardware | None:
    """A target is a hardware file, built in or the user's, that has a `gpu` block."""
    if request.target is None:
        return None
    if not isinstance(request.target, str):
        raise UserError("target takes one GPU's name: for several, run with -m target=h100,t4")
    known = configs.options("hardware", request.config_folders)
    if request.target not in known:
        require_choice("target", request.target, [name for name in known if not name.startswith("tpu")])
    hardware = Hardware.of(configs.read("hardware", request.target, request.config_folders))
    if hardware.gpu is None:
        raise UserError(f"target={request.target} must be an NVIDIA GPU with a gpu block, as in h100.yaml")
    if idle := request.set_by_user(*NEED_A_RUN):
        raise UserError(f"{idle[0]} has no effect with a target, since nothing is run: leave it out")
    if request.settings.limits.isolate is False:
        raise UserError("a target is compiled for in a worker process: drop limits.isolate=false")
    return hardware
