"""The most memory that a stretch of a program has held."""

import contextlib
import re
from pathlib import Path

import torch


class PeakMemory:
    """Measures from now on: a GPU's allocated tensors, or all that the process has in RAM.

    Args:
        device: whose memory it is. That of the CPU is known on Linux only.
        resets: whether to clear the peak that torch or the system keeps for the whole process.
            Otherwise nothing is changed, and a peak below an earlier one stays unknown.
    """

    def __init__(self, device: torch.device | str = "cpu", *, resets: bool = True) -> None:
        self.device = torch.device(device)
        self._hidden_below = 0 if resets and self._reset() else self._of_process()

    def bytes(self) -> int | None:
        """The peak so far, or None if it is unknown."""
        peak = self._of_process()
        return peak if peak > self._hidden_below else None

    def _reset(self) -> bool:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            return True
        with contextlib.suppress(OSError):
            return bool(Path("/proc/self/clear_refs").write_text("5"))
        return False

    def _of_process(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        # Unlike `getrusage`, this does not start at the peak of the parent process.
        with contextlib.suppress(OSError):
            if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
                return 1024 * int(found[1])
        return 0
