"""A GPU that is not here. Given its description, XLA's real compiler needs no device, but cannot autotune."""

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from tokattn.devices.device import DEFAULT_GPU_SHARE, Device
from tokattn.errors import Unsupported, UserError
from tokattn.theory.chip import HOPPER, Chip
from tokattn.theory.hardware import Hardware

INSTALL = 'run pip install ".[target]" in tokattn\'s folder'
DRIVER = (
    "needs NVIDIA's driver library even to compile: run `micromamba create -y -p driver -c conda-forge "
    "cuda-compat` and `export LD_LIBRARY_PATH=$PWD/driver/cuda-compat`, or set kernel=blockwise"
)
# The plugin would otherwise look for a real GPU, and might claim one.
ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}
OPTIONS = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}
DESCRIPTION = """
platform_name: "CUDA"
device_description_str: {kind}
dnn_version_info {{ major: 9 minor: 19 }}
gpu_device_info {{
  name: {kind}
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core} clock_rate_ghz: {ghz}
  device_memory_size: {memory} memory_bandwidth: {bandwidth} l2_cache_size: {gpu.l2_bytes}
  threads_per_core_limit: {gpu.threads_per_core}
  shared_memory_per_core: {gpu.shared_bytes_per_core}
  shared_memory_per_block_optin: {gpu.shared_bytes_per_block}
  max_blocks_per_multiprocessor: {gpu.blocks_per_core} reserved_shared_memory_per_block: {reserved}
  # The same on every NVIDIA GPU since Turing.
  threads_per_warp: 32 threads_per_block_limit: 1024 shared_memory_per_block: 49152
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.19.0"
}}
"""


def require_compiler() -> None:
    if sys.platform != "linux":
        raise UserError("target needs Linux, since XLA's GPU compiler is built for no other system")
    if not any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")):
        raise UserError(f"target needs XLA's GPU compiler: {INSTALL}")
    if jax.__version_info__ < (0, 12):
        raise UserError(f"target needs JAX 0.12 or later: {INSTALL}")


def require_cudnn() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Unsupported(f"kernel cudnn {DRIVER}") from error


def _description(hardware: Hardware) -> str:
    gpu = hardware.gpu
    assert gpu
    reserved = gpu.shared_bytes_per_core - gpu.shared_bytes_per_block
    return DESCRIPTION.format(
        gpu=gpu,
        kind=json.dumps(gpu.kind),
        major=gpu.capability // 10,
        minor=gpu.capability % 10,
        features="feature_extension: ACCELERATED_FEATURES" if gpu.capability >= HOPPER else "",
        ghz=gpu.clock_hz / 1e9,
        memory=int(hardware.memory_bytes),
        bandwidth=int(hardware.bytes_per_s),
        reserved=reserved,
    )


@functools.cache
def _topology(description: str, count: int) -> list[Any]:
    jax.devices()  # loads the plugin
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(platform="cuda", topology=layout, target_config=description).devices


def devices(hardware: Hardware, count: int = 1) -> list[Any]:
    """That many on one host. Programs compile for them, and nothing can be put on them."""
    return _topology(_description(hardware), count)


def describe(hardware: Hardware) -> Device:
    assert hardware.gpu
    share = hardware.jax_memory_share or DEFAULT_GPU_SHARE
    return Device(
        hardware.chip,
        f"{hardware.gpu.kind} (compiled only)",
        round(share * hardware.memory_bytes),
        share,
        matmul_precision=jax.config.jax_default_matmul_precision or "default",
        target=hardware,
    )


@contextlib.contextmanager
def answering_for(chip: Chip) -> Iterator[None]:
    """JAX asks the attached device, here a CPU, which head sizes cuDNN takes. It has no public way round."""
    from jax._src.cudnn import fused_attention_stablehlo

    def is_at_least(capability: str) -> bool:
        return chip.is_at_least(int(capability.replace(".", "")))

    with mock.patch.object(fused_attention_stablehlo, "check_compute_capability", is_at_least):
        yield
