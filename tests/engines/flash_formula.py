"""The formulas that FlashAttention 2.8.3 documents, written out in float64, and inputs for them."""

from itertools import accumulate

import torch
from torch.utils._python_dispatch import TorchDispatchMode

HEADS, KV_HEADS, SIZE = 4, 2, 64
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "scale and cap": {"softmax_scale": 0.7, "softcap": 2.0},
    "a negative cap": {"softcap": -1.0},
    "a causal window": {"causal": True, "window_size": (2, -1)},
    "causal overrules the right side": {"causal": True, "window_size": (2, 3)},
    "a window that ends at the query": {"window_size": (2, 0)},
    "only the query's own key": {"window_size": (0, 0)},
    "both sides": {"window_size": [2, 1]},
    "only a left side": {"window_size": (1, -1)},
    "only a right side": {"window_size": (-1, 2)},
    "slopes": {"alibi_slopes": (HEADS,)},
    "slopes for each sequence": {"alibi_slopes": (3, HEADS), "causal": True},
    "slopes for each sequence in a window": {"alibi_slopes": (3, HEADS), "window_size": (1, 1)},
}


def options_named(name, device="cpu"):
    chosen = dict(OPTIONS[name])
    if "alibi_slopes" in chosen:
        chosen["alibi_slopes"] = torch.rand(chosen["alibi_slopes"], device=device)
    return chosen


def formula(q, k, v, sequence, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence's output [Tq, H, D] and lse [H, Tq]."""
    k, v = (x.double().repeat_interleave(HEADS // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (softmax_scale or SIZE**-0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    i, j = (torch.arange(len(x), device=q.device) for x in (q, k))
    ahead = j - (i[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.expand(3, HEADS)[sequence, :, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    weights = scores.exp() * ((ahead >= -left) & (ahead <= (0 if causal else right)))
    total = weights.sum(dim=-1)
    out = torch.einsum("hqk,khd->qhd", weights / total.where(total > 0, 1)[..., None], v)
    return out.float(), total.log().where(total > 0, torch.inf).float()


def random(*lead, heads=KV_HEADS, device="cpu"):
    return torch.randn(*lead, heads, SIZE, device=device)


def bounds(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def with_gradients(out, *inputs):
    return out, torch.autograd.grad(out.sin().sum(), inputs)


def rotated(x, positions, cos, sin, interleaved):
    """x is [T, H, D]. Each pair of elements is a complex number."""
    half = cos.shape[1]
    parts = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    turned = torch.complex(x[..., parts[0]], x[..., parts[1]]) * torch.complex(cos, sin)[positions, None]
    x = x.clone()
    x[..., parts[0]], x[..., parts[1]] = turned.real, turned.imag
    return x


def angles(device="cpu"):
    turns = torch.rand(12, 16, device=device) * 6
    return {"rotary_cos": turns.cos(), "rotary_sin": turns.sin()}


class Work(TorchDispatchMode):
    """Lists the operators of a call, apart from views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.name():
            self.names.append(function.name())
        return function(*args, **kwargs or {})
