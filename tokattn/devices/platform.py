"""The platform that a program is traced for, which need not be the one that is attached."""

import jax

# Part of every `jit` cache's key, so a program that was traced for one platform never serves another.
tracing_for = jax.make_user_context(None)


def current() -> str:
    """`cpu`, `gpu` or `tpu`: the one given to `tracing_for`, and outside it the attached device's."""
    return tracing_for.value or jax.default_backend()
