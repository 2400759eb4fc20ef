"""Who holds which block of the KV cache, and which prefixes the blocks remember.

Requests with a common prefix share its full blocks, which nobody writes again. A request that shares only the start
of a block has to write the rest, so it gets a copy. A freed block keeps its contents until its space is needed.
"""

import math
from collections.abc import Callable

from .request import Request


class BlockPool:
    def __init__(self, count: int, size: int, copy: Callable[[int, int], None], shares: bool = True) -> None:
        """A model with recurrent layers shares nothing, since no block holds its state after a prefix."""
        self.size, self.copy, self.shares = size, copy, shares
        self.users = [0] * count
        self.free = dict.fromkeys(range(count))  # an ordered set, with the longest unused first
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        self.block_of: dict[bytes, int] = {}  # for each known prefix, the block with its last token
        self.prefixes_in: dict[int, list[bytes]] = {}

    def admit(self, request: Request) -> bool:
        """Give `request` blocks for all its tokens, starting with those that are already filled; or give it none."""
        shared, cached = self.longest_match(request.prefixes[:-1])  # the last token must run, for its logits
        partial = shared.pop() if cached % self.size else None
        already_held = sum(self.users[block] > 0 for block in shared)
        if math.ceil(len(request.tokens) / self.size) - already_held > len(self.free):
            return False
        request.blocks, request.cached = [self.hold(block) for block in shared], cached
        self.grow(request, len(request.tokens))
        if partial is not None and partial != (own := request.blocks[len(shared)]):
            self.copy(partial, own)
        return True

    def longest_match(self, prefixes: list[bytes]) -> tuple[list[int], int]:
        """The blocks with the longest of `prefixes` that is cached, and its length."""
        blocks: dict[int, int] = {}  # by their place in the sequence
        length = 0
        for index, prefix in enumerate(prefixes):
            if length < index // self.size * self.size:  # the block before was not found whole
                break
            if prefix in self.block_of:
                blocks[index // self.size], length = self.block_of[prefix], index + 1
        return list(blocks.values()), length

    def grow(self, request: Request, length: int) -> bool:
        """Add empty blocks until `length` tokens fit, unless too few are free."""
        missing = math.ceil(length / self.size) - len(request.blocks)
        if missing > len(self.free):
            return False
        for _ in range(missing):
            block = next(iter(self.free))
            for prefix in self.prefixes_in.pop(block, []):
                del self.block_of[prefix]
            request.blocks.append(self.hold(block))
        return True

    def publish(self, request: Request, start: int) -> None:
        """Offer others the tokens that `request` has cached from `start` on."""
        for index in range(start, request.cached) if self.shares else ():
            prefix, block = request.prefixes[index], request.blocks[index // self.size]
            if prefix not in self.block_of:
                self.block_of[prefix] = block
                self.prefixes_in.setdefault(block, []).append(prefix)

    def hold(self, block: int) -> int:
        self.users[block] += 1
        self.free.pop(block, None)
        return block

    def release(self, request: Request) -> None:
        for block in reversed(request.blocks):  # so that a prefix outlives what follows it
            self.users[block] -= 1
            if not self.users[block]:
                self.free[block] = None
        request.blocks, request.cached = [], 0
