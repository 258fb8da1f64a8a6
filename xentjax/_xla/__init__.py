"""Every workaround for the compiler.

`python -m benchmarks.workarounds` shows the harm that each one prevents. One that prevents none on
any supported jax is to be deleted.
"""
