import mmap
import sys

import pytest

from clkernels.analysis import PeakMemory

MIB = 1 << 20


def hold(size):
    with mmap.mmap(-1, size) as block:
        block[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the peak")
def test_a_passing_peak_is_seen_unless_an_earlier_one_hides_it():
    peak = PeakMemory()
    before = peak.bytes()
    hold(64 * MIB)
    assert peak.bytes() - before == pytest.approx(64 * MIB, abs=8 * MIB)
    hidden = PeakMemory(resets=False)
    hold(16 * MIB)
    assert hidden.bytes() is None
    hold(96 * MIB)
    assert hidden.bytes() - before == pytest.approx(96 * MIB, abs=8 * MIB)
    assert PeakMemory().bytes() - before < 8 * MIB
