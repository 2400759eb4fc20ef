"""`causal_conv1d`, as a gather for each of its taps. No shape depends on an index's value."""

import torch
from torch import Tensor
from torch.nn import functional

from opreg import StateBatch
from opreg.kit import Sequences, store_states
from opreg_torch.claims import implement


@implement("causal_conv1d", features=["strided"])
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    batch: StateBatch,
    *,
    bias: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    (count, channels), kept = x.shape, state.shape[2]
    if not count:
        return x.new_empty(x.shape)
    sequences, tokens = Sequences.of(batch, count, len(state)), torch.arange(count, device=x.device)
    own = sequences.of_tokens(count)
    # The rows of `inputs` are the tokens, and then each sequence's state.
    earlier = state[sequences.slots].where(sequences.resumes[:, None, None], 0)
    inputs = torch.cat([x.to(state.dtype), earlier.mT.reshape(-1, channels)])
    in_state = count + (torch.searchsorted(sequences.ends, tokens, right=True) + 1) * kept - own.begins
    windows = tokens[:, None] + torch.arange(-kept, 1, device=x.device)
    windows = windows.where(windows >= own.begins[:, None], windows + in_state[:, None])

    y = x.float() * weight[:, kept]
    for tap in range(kept):
        y.addcmul_(inputs[windows[:, tap]], weight[:, tap])
    y = y if bias is None else y.add_(bias)
    y = functional.silu(y, inplace=True) if activation else y

    targets = own.targets(batch)
    if batch.save_slots is None:  # only each sequence's last token has one
        last = (sequences.ends - 1).clamp(min=0)
        targets, windows = targets[last].where(sequences.begins < sequences.ends, -1), windows[last]
    store_states(state, targets, inputs[windows[:, 1:]].mT)
    return own.filled(y.to(x.dtype)).contiguous()
