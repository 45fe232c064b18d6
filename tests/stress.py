"""A watch on memory, for work that is repeated a few times by default and many times with `-m slow`."""

import gc
import mmap
import sys
from pathlib import Path

import pytest


def sizes(quick, full):
    return pytest.mark.parametrize("size", [quick, pytest.param(full, marks=pytest.mark.slow)])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def usage():
    """Resident bytes, and Python's objects, which show a leak that is far smaller."""
    gc.collect()
    sys._clear_type_cache()  # it keeps thousands of the names that were last looked up
    return resident_bytes(), sys.getallocatedblocks()


class Memory:
    """Call `mark` once the work is warm, and again after `rounds` more of it."""

    def __enter__(self):
        self._marks = []
        gc.freeze()  # so that a collection passes over what the other tests have left
        return self

    def __exit__(self, *_):
        gc.unfreeze()

    def mark(self):
        self._marks.append(usage())

    def assert_flat(self, rounds):
        """One object kept in each round shows in the count. A leak outside Python shows at the full size."""
        resident, objects = (after - before for before, after in zip(*self._marks, strict=True))
        assert objects < rounds and resident < 16 * 2**20, f"{objects} more objects and {resident:,} more bytes"
