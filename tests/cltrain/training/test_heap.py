import os
import platform
import subprocess
import sys

import pytest

from cltrain.training import process

# It prints the MiB that stay resident after 128 MiB were freed, within the block and after it.
SCRIPT = """
import mmap, runpy, sys
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE >> 20
def kept():
    blocks = [b"x" * (8 << 20) for _ in range(16)]
    del blocks
    return resident() - before
keeping, before = runpy.run_path(sys.argv[1])["keeping_freed_memory"], resident()
with keeping():
    print(kept())
print(kept())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
@pytest.mark.parametrize("tuning", [{}, {"MALLOC_TRIM_THRESHOLD_": "100000"}])
def test_freed_memory_is_kept_only_in_the_block_and_if_the_user_has_not_tuned_it(tuning):
    environment = {key: value for key, value in os.environ.items() if "MALLOC" not in key}
    command = [sys.executable, "-c", SCRIPT, process.__file__]
    within, after = map(int, subprocess.check_output(command, env=environment | tuning).split())
    assert (within >= 120, after < 64) == (not tuning, True)
