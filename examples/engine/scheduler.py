"""Continuous batching: which tokens run in each step. It deals in lists, and touches no tensor."""

from collections import Counter, deque
from itertools import zip_longest

from .blocks import BlockPool
from .request import Chunk, Request


class Scheduler:
    """First come, first served. The oldest request always advances, so every request ends."""

    def __init__(self, pool: BlockPool, max_batch: int, max_step_tokens: int, speculate: int) -> None:
        self.pool, self.max_batch, self.max_step_tokens, self.speculate = pool, max_batch, max_step_tokens, speculate
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first, so decodes come before a prefill
        # A running request has a slot for its recurrent state, and one for the state after each guess.
        self.free_states = [[*range(number, max_batch * (1 + speculate), max_batch)] for number in range(max_batch)]
        self.counts: Counter[str] = Counter()

    def schedule(self) -> list[Chunk]:
        """A chunk for each running request, and for each waiting one that fits, until the step is full."""
        chunks: list[Chunk] = []
        budget = self.max_step_tokens
        while budget and (len(chunks) < len(self.running) or self.admit()):
            request = self.running[len(chunks)]
            tokens = request.tokens[request.cached : request.cached + budget]
            most = min(self.speculate, budget - len(tokens), request.max_length - len(request.tokens) - 1)
            chunk = Chunk(request, tokens, look_up_draft(request.tokens, most) if most else [])
            if not self.make_room(chunk):
                break
            chunks.append(chunk)
            budget -= chunk.q_len
        return chunks

    def admit(self) -> bool:
        if not self.waiting or len(self.running) == self.max_batch:
            return False
        if self.can_soon_share(self.waiting[0]) or not self.pool.admit(self.waiting[0]):
            return False
        self.counts["shared tokens"] += self.waiting[0].cached
        self.waiting[0].states = self.free_states.pop()
        self.running.append(self.waiting.popleft())
        return True

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request)
        self.free_states.append(request.states)

    def can_soon_share(self, request: Request) -> bool:
        """Whether a running request is about to fill the first block that `request` would have to fill itself."""
        prefixes = request.prefixes[:-1]
        end = (self.pool.longest_match(prefixes)[1] // self.pool.size + 1) * self.pool.size
        wanted = prefixes[end - 1 : end]
        return (
            self.pool.shares
            and bool(wanted)
            and any(each.cached < end and each.prefixes[end - 1 : end] == wanted for each in self.running)
        )

    def make_room(self, chunk: Chunk) -> bool:
        """Preempt the youngest requests until the chunk has its blocks. False if its own request had to go."""
        while not self.pool.grow(chunk.request, chunk.kv_len):
            youngest = self.running[-1]
            self.release(youngest)  # it keeps its tokens, and will prefill those that are evicted meanwhile
            self.waiting.appendleft(youngest)
            self.counts["preemptions"] += 1
            if youngest is chunk.request:
                return False
        return True

    def advance(self, chunk: Chunk, predicted: list[int]) -> None:
        """Take the model's choices: the one after the chunk's tokens, and one after each token of its draft."""
        request, start = chunk.request, chunk.request.cached
        request.cached += len(chunk.tokens)
        if request.cached == len(request.tokens):  # otherwise more of the prompt is to come
            for token, guess in zip_longest(predicted, chunk.draft):
                request.append(token)
                if token != guess or request.is_done:
                    break  # the keys of the remaining guesses lie beyond `cached`, and will be overwritten
                request.cached += 1
                self.counts["guessed tokens"] += 1
        states, accepted = request.states, request.cached - start - len(chunk.tokens)
        states[0], states[accepted] = states[accepted], states[0]
        self.pool.publish(request, start)
        if request.is_done:
            self.release(request)


def look_up_draft(tokens: list[int], most: int) -> list[int]:
    """Prompt lookup: guess that the last few tokens go on as they did when they last occurred."""
    for size in (3, 2):
        ending = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == ending:
                return tokens[end : end + most]
    return []
