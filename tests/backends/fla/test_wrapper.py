"""What the backend does around FLA's kernels, with the reference in their place. Parity cells run the real ones."""

import pytest
import torch

import opreg_reference
from opreg import Inputs, StateBatch
from opreg.runtime.dispatch import verification
from opreg.runtime.dispatch.state import state
from opreg_fla import delta_rule
from support import implementations

SPEC = state.catalog.spec("gated_delta_rule")


def kernel(q, k, v, g, beta, *, scale, initial_state, use_qk_l2norm_in_kernel, cu_seqlens, **_):
    """Like FLA's, it trusts its arguments, and leaves the rows behind the last bound undefined."""
    assert all(each.is_contiguous() for each in (q, k, v, g, beta, initial_state))
    assert cu_seqlens[0] == 0 and (cu_seqlens.diff() >= 0).all() and not (g < -1000).any()
    last, batch = initial_state.clone(), StateBatch(torch.arange(len(initial_state)), cu_seqlens)
    options = {"scale": scale, "normalize": use_qk_l2norm_in_kernel}
    out = opreg_reference.gated_delta_rule(q[0], k[0], v[0], g[0], beta[0], last, batch, **options)
    out[cu_seqlens[-1] :] = torch.nan
    return out[None], last


@pytest.mark.parametrize("case", [case for case in SPEC.cases if not case.large], ids=lambda case: case.name)
def test_a_case_agrees_with_the_reference_or_saves_states(case):
    arguments = SPEC.bind(**case.make(Inputs("cpu", torch.bfloat16)))
    if arguments["batch"].save_slots is not None:
        assert "save_slots" in delta_rule.declines(SPEC.describe(arguments))
        return

    def run(given):
        out = given.pop("out")
        result = delta_rule.gated_delta_rule(kernel, **given)
        return result if out is None else out.copy_(result)

    verification.against_reference(implementations(SPEC.name)["fla"], arguments, lambda copies: run(dict(copies)))
