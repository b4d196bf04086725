"""A Dask preload. Dask opens a web server in each process, even when asked for no dashboard."""

from typing import Any


def dask_setup(node: Any) -> None:
    node.http_server.stop()
