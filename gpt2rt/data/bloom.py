"""A Bloom filter of 64-bit keys, a whole array at a time."""

import math

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def mix(keys: Keys) -> Keys:
    """SplitMix64's step: a permutation in which each bit of the input affects every bit of the output."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


class BloomFilter:
    def __init__(self, keys: Keys, rate: float) -> None:
        """Holds `keys`, and takes any other key for one of them with a probability of at most `rate`."""
        self._probes = math.ceil(-math.log2(rate))
        # Each key sets at most `_probes` bits, so at most half are set, and a probe stops half the strangers or more.
        self._bytes = np.zeros(1 << (2 * self._probes * len(keys) // 8).bit_length(), np.uint8)
        for _ in range(self._probes):
            keys = mix(keys)
            np.bitwise_or.at(self._bytes, *self._places(keys))

    def find(self, keys: Keys) -> NDArray[np.intp]:
        """The indices of the keys that pass. A probe takes only those left, so a stranger costs two on average."""
        indices = np.arange(len(keys))
        for _ in range(self._probes):
            keys = mix(keys)
            places, bits = self._places(keys)
            passed = np.flatnonzero(self._bytes[places] & bits)
            keys, indices = keys[passed], indices[passed]
        return indices

    def _places(self, keys: Keys) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        places = (keys >> np.uint64(3)).view(np.int64) & (len(self._bytes) - 1)
        return places, np.uint8(1) << (keys.astype(np.uint8) & np.uint8(7))
