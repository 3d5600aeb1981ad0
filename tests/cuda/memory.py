"""The stand-in's device memory: a pool that gives freed blocks out again, as CuPy's does."""

import bisect
from collections import Counter, defaultdict

import numpy as np

GUARD = 512  # bytes on both sides of an allocation, and its alignment
POISON = 0xFF  # NaN in every float dtype


class Block:
    def __init__(self, capacity, device_id):
        self.raw, self.capacity, self.device_id = np.full(capacity + 3 * GUARD, POISON, np.uint8), capacity, device_id
        self.start = GUARD + -self.raw.ctypes.data % GUARD
        self.address, self.size = self.raw.ctypes.data + self.start, None  # it has no size while it is free

    def check_guards(self):
        guards = self.raw[: self.start].tobytes() + self.raw[self.start + self.size :].tobytes()
        assert guards.count(POISON) == len(guards), "a kernel wrote outside an array"


class Memory:
    """What the arrays over one block hold on to."""

    def __init__(self, pool, block):
        self.pool, self.block, self.device_id = pool, block, block.device_id

    def __del__(self):
        if POISON is not None:  # else Python is exiting
            self.pool.free(self.block)


class Pool:
    def __init__(self):
        self.addresses, self.blocks, self.idle = [], {}, defaultdict(list)
        self.used, self.total = Counter(), Counter()

    def allocate(self, size, device_id):
        capacity = size + -size % GUARD
        if idle := self.idle[capacity, device_id]:
            block = idle.pop()
        else:
            block = Block(capacity, device_id)
            self.blocks[block.address] = block
            bisect.insort(self.addresses, block.address)
            self.total[device_id] += capacity
        block.size = size
        self.used[device_id] += capacity
        return Memory(self, block)

    def free(self, block):
        block.size = None
        block.raw.fill(POISON)
        self.used[block.device_id] -= block.capacity
        self.idle[block.capacity, block.device_id].append(block)

    def release(self, device_id):
        for key in [key for key in self.idle if key[1] == device_id]:
            for block in self.idle.pop(key):
                self.addresses.remove(self.blocks.pop(block.address).address)
                self.total[device_id] -= block.capacity

    def reached(self, words, device_id):
        """The blocks that any of these words point into, which must be in use and on this GPU."""
        found = set()
        for word in words:
            index = bisect.bisect(self.addresses, word)
            block = self.blocks[self.addresses[index - 1]] if index else None
            if block and word < block.address + block.capacity:
                assert block.size is not None, "a launch uses memory that has been freed"
                assert block.device_id == device_id, f"memory of GPU {block.device_id} while {device_id} is current"
                found.add(block)
        return found
