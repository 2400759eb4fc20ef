"""One prompt on its way through the engine, and the part of it that one step computes."""

from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256

from torch import Tensor


@dataclass(frozen=True)
class ImagePrompt:
    """What a vision-language model makes of a prompt with images."""

    embeddings: Tensor  # [T, hidden], with the images' features in place of their placeholders
    positions: Tensor  # [3, T]
    delta: int  # a generated token's position, less its index
    digest: bytes  # of the images, since equal placeholders may stand for different pixels


class Request:
    """It ends after `max_new_tokens`, or with the first token that is in `stop`. At `temperature` 0 it is greedy."""

    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        stop: Collection[int] = (),
        images: ImagePrompt | None = None,
        temperature: float = 0,
    ) -> None:
        self.prompt_length, self.max_length = len(prompt), len(prompt) + max_new_tokens
        self.stop, self.images, self.temperature = stop, images, temperature
        self.tokens: list[int] = []  # the prompt, then the answer
        self.prefixes: list[bytes] = []  # for each token, a hash of it and of all that comes before
        self.blocks: list[int] = []
        self.cached = 0  # how many of the tokens have their keys and values in those blocks
        self.states: list[int] = []  # its slots for recurrent layers. The first holds the state after those tokens
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        before = self.prefixes[-1] if self.prefixes else self.images.digest if self.images else b""
        self.prefixes.append(sha256(b"%d %b" % (token, before)).digest())
        self.tokens.append(token)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def is_done(self) -> bool:
        has_stopped = len(self.tokens) > self.prompt_length and self.tokens[-1] in self.stop
        return has_stopped or len(self.tokens) >= self.max_length


@dataclass(frozen=True)
class Chunk:
    """A request's share of one step: a piece of its prompt or its last token, then any guesses at what follows."""

    request: Request
    tokens: list[int]
    draft: list[int]

    @property
    def q_len(self) -> int:
        return len(self.tokens) + len(self.draft)

    @property
    def kv_len(self) -> int:
        return self.request.cached + self.q_len
