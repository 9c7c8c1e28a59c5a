"""The chip that a program is traced for, which need not be the one that is attached."""

import jax

from tokattn.theory.chip import Chip

# Part of every `jit` cache's key, so a program that was traced for one chip never serves another.
tracing_for = jax.make_user_context(None)


def attached() -> Chip:
    device = jax.local_devices()[0]
    capability = getattr(device, "compute_capability", "").replace(".", "")  # AMD's is a name
    return Chip(device.platform, int(capability) if capability.isdigit() else None)


def current() -> Chip:
    """The one given to `tracing_for`, and outside it the attached device's."""
    return tracing_for.value or attached()
