"""The cache formats: their bytes, what they keep of a row, what is refused, and the ways of calling."""

import hashlib
import struct

import pytest
import torch

import opreg
import opreg_reference
from opreg import Inputs, InvalidInputError, NoBackendError, PagedBatch
from opreg.ops.kv_cache.cases import write
from support import case_arguments, only, targets

FORMATS = ["int8", "k8v4", "int4"]
each_format = pytest.mark.parametrize("kv_format", FORMATS)
each_backend = pytest.mark.parametrize(("backend", "device"), targets("kv_cache_read", interpreter=True))
# Caches are stored data. No change may alter these.
DIGESTS = {"int8": "093c613de144099c", "k8v4": "a6d141c0f92c81d7", "int4": "d764c108201e2908"}


@pytest.fixture(autouse=True)
def without_builds():
    with opreg.registry.use(prefer=["torch"]):
        yield


def written(rows, kv_format, block_size=4, values=None):
    """Caches that hold `rows`, `[T, H, D]`, from slot 0 on."""
    tokens, heads, size = rows.shape
    caches = opreg.empty_kv_cache(
        -(-tokens // block_size), block_size, heads, size, kv_format=kv_format, device=rows.device
    )
    slots = torch.arange(tokens, device=rows.device)
    opreg.kv_cache_write(rows, rows if values is None else values, *caches, slots, kv_format=kv_format)
    return caches


def round_trip(rows, kv_format, dtype=torch.float32):
    slots = torch.arange(len(rows), device=rows.device)
    return opreg.kv_cache_read(*written(rows, kv_format), slots, kv_format=kv_format, dtype=dtype)


def header(step, offset):
    return [*struct.pack("<f", step)[2:], *struct.pack("<f", offset)[2:]]


@pytest.mark.parametrize(("kv_format", "size"), [(None, 512), ("int8", 264), ("k8v4", 200), ("int4", 136)])
@pytest.mark.parametrize("block_size", [1, 16])
def test_the_bytes_for_a_tokens_head_of_128(kv_format, size, block_size):
    caches = opreg.empty_kv_cache(3, block_size, 2, 128, kv_format=kv_format, dtype=torch.bfloat16)
    assert sum(cache.nbytes for cache in caches) == 3 * block_size * 2 * size
    assert {(len(cache), cache.dtype) for cache in caches} == {(3, torch.uint8 if kv_format else torch.bfloat16)}


def test_a_cache_without_a_format_has_the_layouts_shape():
    keys, values = opreg.empty_kv_cache(3, 16, 2, 24, value_size=8, layout="HND", dtype=torch.float8_e5m2)
    assert (keys.shape, values.shape, keys.dtype) == ((3, 2, 16, 24), (3, 2, 16, 8), torch.float8_e5m2)


def test_a_head_of_a_block_has_its_rows_codes_and_then_their_steps_and_offsets():
    codes = torch.tensor([-128, 127, *range(-15, 15)])
    rows = torch.stack([3 + 0.5 * codes, -1 + 2.0 * codes.flip(0)])[:, None].expand(2, 2, 32)
    cache, _ = written(rows, "int8", block_size=2)
    expected = [*(codes & 255).tolist(), *(codes.flip(0) & 255).tolist(), *header(0.5, 3), *header(2, -1)]
    assert cache.shape == (1, 2, 2, 9, 4)
    assert cache[0, 0].flatten().tolist() == cache[0, 1].flatten().tolist() == expected


def test_4_bit_codes_are_of_the_rotated_row_with_the_even_channel_in_the_low_bits():
    codes = (torch.arange(32) * 5 % 16 - 8).tolist()
    signs = [-1 if 0x03707344 >> channel & 1 else 1 for channel in range(32)]
    rotated = [0.25 + 0.5 * code for code in codes]
    row = [signs[i] * sum((-1) ** (i & j).bit_count() * rotated[j] for j in range(32)) for i in range(32)]
    cache, _ = written(torch.tensor([[row]]), "int4", block_size=1)
    packed = [even & 15 | (odd & 15) << 4 for even, odd in zip(codes[::2], codes[1::2], strict=True)]
    assert cache.shape == (1, 1, 1, 10, 2)
    assert cache.flatten().tolist() == packed + header(7.5 / 16, 7.5 / 32)  # a 16th of the range, and half of that


@each_backend
def test_bfloat16_holds_every_level_of_a_4_bit_row(backend, device):
    rows, magnitudes = Inputs(device, torch.float32).normal(2, 200, 1, 32)
    rows[:100, 0, 0] *= 100  # which makes the rotated row lie far from 0
    with only(backend):
        cache, _ = written(rows * (magnitudes[..., :1] * 20).exp2(), "int4", block_size=1)
    step, offset = cache.view(200, -1)[:, -4:].contiguous().view(torch.bfloat16).double().split(1, dim=1)
    levels = offset + torch.arange(-8, 8, device=device) * step
    assert torch.equal(levels.bfloat16().double(), levels)


@pytest.mark.parametrize(("backend", "device"), targets("kv_cache_read"))
def test_draft_tokens_on_4_bit_keys_keep_the_bound_under_widely_spread_scores(backend, device):
    inputs = Inputs(device, torch.bfloat16)
    keys, values = inputs.normal(2, 1024, 2, 64)
    caches, query = written(keys, "int4", block_size=16, values=values), 4 * inputs.normal(60 * 7, 16, 64)
    batch = PagedBatch.from_lists([list(range(64))] * 60, list(range(965, 1025)), [7] * 60, device=device)
    opreg.paged_attention.check(query, *caches, batch, kv_format="int4", backend=backend)


@each_format
@each_backend
def test_every_backend_writes_the_pinned_bytes(kv_format, backend, device):
    numbers = torch.arange(7 * 2 * 128, device=device)
    rows = ((numbers * numbers * 7919 + 13 * numbers) % 2039 - 1000).view(7, 2, 128).half() / 256
    with only(backend):
        caches = written(rows, kv_format, values=-rows.flip(2))
    stored = bytes(torch.cat([cache.flatten() for cache in caches]).tolist())
    assert hashlib.sha256(stored).hexdigest()[:16] == DIGESTS[kv_format]


@pytest.mark.parametrize(("kv_format", "errors"), [("int8", (0.007, 0.007)), ("k8v4", (0.007, 0.11))])
@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e30])
def test_a_rows_error_is_in_proportion_to_the_row(kv_format, errors, magnitude):
    rows = Inputs("cpu", torch.float64).normal(64, 2, 128)
    read = round_trip((rows * magnitude).float(), kv_format)
    for own, bound in zip(read, errors, strict=True):
        assert (own.double() / magnitude - rows).norm() < bound * rows.norm()


@each_backend
def test_zeros_an_outlier_and_float16s_extremes_are_stored_sensibly_and_a_nan_stays_in_its_row(backend, device):
    rows = write.extreme_rows(Inputs(device, torch.float16), 128)
    with only(backend):
        keys, values = round_trip(rows, "k8v4", torch.float16)
    is_finite = rows.isfinite().all(dim=-1)
    assert torch.equal(keys[:4], rows[:4]) and not values[:2].any()
    for read, bound in ((keys, 0.03), (values, 0.15)):
        assert read[~is_finite].isnan().all() and read[is_finite].isfinite().all()
        errors = (read.double() - rows).norm(dim=-1)
        assert (errors <= bound * rows.double().norm(dim=-1))[is_finite].all()


@each_backend
@pytest.mark.parametrize("queries", [1, 20])
def test_attention_is_right_beside_extreme_values_and_spoilt_only_by_a_nan_that_it_sees(backend, device, queries):
    inputs = Inputs(device, torch.float16)
    keys, values = inputs.normal(2, 96, 1, 128)
    values[[0, 1, 32, 64]] = write.extreme_rows(inputs, 128)[[0, 4, 7, 5]]
    values[33:64] = values[32]
    values[31] = torch.nan  # after the first sequence's end, in its last block
    caches = written(keys, "k8v4", block_size=16, values=values)
    batch = PagedBatch.from_lists([[0, 1], [2, 3], [4, 5]], [31, 32, 32], [queries] * 3, device=device)
    arguments = inputs.normal(3 * queries, 4, 128), *caches, batch
    with only(backend):
        result = opreg.paged_attention(*arguments, kv_format="k8v4").view(3, -1, 128).float()
    expected = opreg_reference.paged_attention(*arguments, kv_format="k8v4").view(3, -1, 128).float()
    assert result[2].isnan().all() and result[:2].isfinite().all()
    assert ((result - expected)[:2].abs().amax(-1) <= 4e-3 * expected[:2].abs().amax(-1)).all()


@pytest.mark.parametrize(("backend", "device"), [each for each in targets("kv_cache_read") if "torch" not in each.id])
def test_an_invariant_token_has_the_same_bits_decoded_or_prefilled(backend, device):
    inputs = Inputs(device, torch.bfloat16)
    caches = written(inputs.normal(700, 2, 128), "k8v4", block_size=16)
    query, blocks = inputs.normal(700, 4, 128), list(range(44))

    def attend(start, stop):
        batch = PagedBatch.from_lists([blocks], [stop], [stop - start], device=device)
        return opreg.paged_attention(query[start:stop], *caches, batch, kv_format="k8v4", batch_invariant=True)

    with only(backend):
        whole = attend(0, 700)
        assert all(torch.equal(attend(start, stop), whole[start:stop]) for start, stop in ((699, 700), (500, 530)))


@each_backend
def test_copy_blocks_moves_a_blocks_tokens(backend, device):
    caches = written(Inputs(device, torch.float32).normal(12, 3, 32), "k8v4")
    slots = torch.arange(12, device=device)
    before = opreg.kv_cache_read(*caches, slots[8:], kv_format="k8v4")
    with only(backend):
        for cache in caches:
            opreg.copy_blocks(cache, cache, torch.tensor([[2, 0]], device=device))
    torch.testing.assert_close(opreg.kv_cache_read(*caches, slots[:4], kv_format="k8v4"), before, rtol=0, atol=0)


@pytest.mark.parametrize("is_one_pool", [False, True], ids=["two caches", "one pool"])
def test_a_compiled_layer_equals_an_eager_one(is_one_pool, device):
    def layer(a, batch):
        opreg.rope_kv_write(**a)
        caches = a["key_cache"], a["value_cache"]
        output = opreg.paged_attention(a["query"], *caches, batch, kv_format="k8v4")
        return output, *opreg.kv_cache_read(*caches, a["slot_mapping"], kv_format="k8v4")

    def arguments():
        a = case_arguments("rope_kv_write", "k8v4", device, torch.bfloat16)
        a |= {"query": a["query"].unflatten(1, (-1, 128)), "slot_mapping": torch.arange(7, device=device)}
        return write.in_one_pool(Inputs(device, torch.bfloat16), a) if is_one_pool else a

    batch, eager, compiled = PagedBatch.from_lists([[0]], [7], [7], device=device), arguments(), arguments()
    with opreg.registry.use(prefer=["cuda", "cpp"]):
        results = torch.compile(layer, fullgraph=True)(compiled, batch)
        torch.testing.assert_close(results, layer(eager, batch), rtol=0, atol=0)
    assert all(torch.equal(compiled[name], eager[name]) for name in ("key_cache", "value_cache"))


def call_on(op, caches, **options):
    rows, slots = torch.zeros(1, 2, 128), torch.tensor([0])
    if op == "kv_cache_write":
        return opreg.kv_cache_write(rows, rows, *caches, slots, **options)
    if op == "kv_cache_read":
        return opreg.kv_cache_read(*caches, slots, **options)
    if op == "paged_attention":
        return opreg.paged_attention(rows, *caches, PagedBatch.from_lists([[0]], [1]), **options)
    return opreg.rope_kv_write(
        slots, rows, rows.clone(), rows.clone(), 128, torch.ones(1, 128), *caches, slots, **options
    )


@pytest.mark.parametrize("op", ["kv_cache_write", "rope_kv_write", "kv_cache_read", "paged_attention"])
@pytest.mark.parametrize(
    ("made_as", "options", "cause"),
    [
        ("int8", {}, "kv_format is None, but must be 'int8' or 'k8v4' or 'int4'"),
        ("int8", {"kv_format": "int4"}, r"key_cache \(kv_format='int4'\) is uint8 .*empty_kv_cache"),
        ("k8v4", {"kv_format": "int8"}, r"value_cache \(kv_format='int8'\)"),
        ("int8", {"kv_format": "k8v4"}, r"value_cache \(kv_format='k8v4'\)"),
        (None, {"kv_format": "int8"}, r"key_cache \(kv_format='int8'\) is float32"),
        ("int8", {"kv_format": "int2"}, "kv_format is 'int2'"),
        ("int8", {"kv_format": "int8", "k_scale": 2.0}, "k_scale is 2.0, but must be None"),
    ],
)
def test_a_cache_that_does_not_fit_the_named_format_is_refused(op, made_as, options, cause):
    caches = opreg.empty_kv_cache(2, 4, 2, 128, kv_format=made_as)
    with pytest.raises(InvalidInputError, match=cause):
        call_on(op, caches, **options)
    assert not any(cache.any() for cache in caches)


def test_a_view_with_gaps_inside_a_blocks_head_is_refused():
    caches = [cache[:, :, ::2] for cache in opreg.empty_kv_cache(2, 4, 2, 128, kv_format="int8")]
    with pytest.raises(InvalidInputError, match="contiguous within each head of each block"):
        call_on("kv_cache_read", caches, kv_format="int8")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head_size": 80}, "is 80, but must be a multiple of 32"),
        ({"value_size": 48}, "is 48, but must be a multiple of 32"),
        ({"blocks": 0}, "blocks is 0"),
        ({"heads": 2.0}, "heads is 2.0"),
        ({"kv_format": "INT8"}, "'int8' or 'k8v4' or 'int4'"),
        ({"dtype": torch.float8_e4m3fn}, "holds integers"),
        ({"dtype": torch.uint8, "kv_format": None}, "kv_format is None"),
        ({"layout": "DHN"}, "layout is 'DHN'"),
    ],
)
def test_empty_kv_cache_names_what_is_wrong(changes, cause):
    with pytest.raises(InvalidInputError, match=f"empty_kv_cache: .*{cause}"):
        opreg.empty_kv_cache(
            **{"blocks": 2, "block_size": 4, "heads": 2, "head_size": 64, "kv_format": "int8"} | changes
        )


def test_a_backend_that_does_not_name_kv_format_declines(scratch_registry):
    @scratch_registry.implement("kv_cache_write", backend="older")
    def kv_cache_write(key, value, key_cache, value_cache, slot_mapping):
        raise AssertionError

    with (
        scratch_registry.use(prefer=["older"], strict=True),
        pytest.raises(NoBackendError, match="no option kv_format"),
    ):
        written(torch.ones(1, 1, 32), "int8")
