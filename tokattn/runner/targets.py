"""The setting `target`: the GPU that it names, and the settings that mean nothing beside it."""

from tokattn import configs
from tokattn.devices import target
from tokattn.errors import UserError
from tokattn.runner.request import Request
from tokattn.theory.hardware import Hardware

NEED_A_RUN = ("timing", "profile", "processes", "checkpoint", "max_measured_flops", "hourly_price_usd")


def hardware_of(request: Request) -> Hardware | None:
    if (name := request.settings.target) is None:
        return None
    hardware = Hardware.of(configs.read("hardware", name, request.config_folders))
    if hardware.gpu is None:
        raise UserError(
            f"target={name} has no gpu block, and only an NVIDIA GPU can be compiled for: try h100"
        )
    if idle := request.set_by_user(*NEED_A_RUN):
        raise UserError(f"{idle[0]} has no effect with a target, since nothing is run: leave it out")
    if request.settings.limits.isolate is False:
        raise UserError("a target is compiled for in a worker process: drop limits.isolate=false")
    target.require_compiler()
    return hardware
