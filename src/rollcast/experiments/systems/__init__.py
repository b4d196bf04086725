"""The SPNN paper's three systems, written in JAX."""
