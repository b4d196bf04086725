"""Where JAX computes."""

import jax


def on_accelerator() -> bool:
    """Batches that suit one are far larger than a CPU's cache."""
    chosen = jax.config.jax_default_device or jax.default_backend()
    return getattr(chosen, "platform", chosen) != "cpu"
