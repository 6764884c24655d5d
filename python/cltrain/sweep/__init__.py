"""Carrying out a sweep: one run after another, in several processes, or on a cluster."""

import sys

# A plain fork is unsafe once this process has used CUDA or OpenMP.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


def start_forkserver() -> None:
    """Has the workers' common parent load torch. Called early, it does so while we do the same."""
    if START_METHOD == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["cltrain.sweep.launchers"])
        forkserver.ensure_running()
