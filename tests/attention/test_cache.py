import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokattn.attention.cache import TokenStore
from tokattn.attention.mask import EMPTY, Keep, Mask
from tokattn.attention.positions import Span
from tokattn.attention.storage import Codec

WIDTH, CAPACITY = 9, 64
extend = jax.jit(TokenStore.extend)
chunks = st.lists(st.tuples(st.integers(1, WIDTH), st.integers(1, WIDTH)), min_size=1, max_size=7)


@settings(max_examples=60)
@given(st.sampled_from([None, Keep(last=1), Keep(last=4), Keep(last=5, first=2)]), chunks)
def test_every_query_is_offered_exactly_its_keys(keep, counts):
    """Each vector holds its own position, so a slot that is wrong, stale or padding shows."""
    store, start = TokenStore.empty(2, CAPACITY, 3, Codec("float32", 1), keep), np.zeros(2, np.int32)
    assert store.slots == (keep.size if keep else CAPACITY)
    for count in map(np.int32, counts):
        span = Span(start, count, 1 if count.max() == 1 else WIDTH, fresh=not start.any())
        new = np.where(span.real, span.positions, -1).astype(np.float32)[..., None, None].repeat(3, 2)
        values, keys, store = extend(store, new, span)
        values, keys = np.asarray(values), np.broadcast_to(keys, values.shape[:2])
        for row in range(2):
            for query in range(start[row], start[row] + count[row]):
                seen = Mask(keep)(query, keys[row])
                wanted = [k for k in range(query + 1) if not keep or k < keep.first or k > query - keep.last]
                assert sorted(keys[row, seen]) == wanted
                assert (values[row, seen, :, 0] == keys[row, seen, None]).all()
        start = start + count


@pytest.mark.parametrize("size", [6, 32, 40, 128])
@pytest.mark.parametrize(("dtype", "bits"), [("fp8", 8), ("int8", 8), ("int4", 4)])
def test_a_narrow_vector_is_the_size_of_its_formula_and_as_near_as_its_bits_allow(dtype, bits, size):
    vectors = np.random.default_rng(0).uniform(1, 3, (50, size)).astype(np.float32)
    codec = Codec(dtype, size)
    assert sum(array.nbytes for array in codec.encode(vectors)) == 50 * codec.nbytes
    assert codec.nbytes <= size * bits / 8 + 4 * -(-size // 32)
    half_step = {"fp8": 2 / 16, "int8": 3 / 254, "int4": 2 / 30 + 3 / 256}[
        dtype
    ]  # bfloat16 holds int4's range
    assert half_step / 4 < np.abs(codec.rounded(vectors) - vectors).max() <= half_step + 1e-6


@pytest.mark.parametrize("dtype", ["fp8", "int8", "int4"])
def test_constant_and_huge_vectors_stay_finite(dtype):
    vectors = np.float32([[0] * 4, [7] * 4, [1e6, -1e6, 0, 1]])
    rounded = Codec(dtype, 4).rounded(vectors)
    np.testing.assert_allclose(rounded[:2], vectors[:2], atol=1e-6)
    assert rounded[2, 0] >= 448 and rounded[2, 1] <= -448 and np.isfinite(rounded).all()


def test_int8_stores_eight_bits_and_a_scale():
    new = np.random.default_rng(0).standard_normal((1, 5, 2, 16)).astype(np.float32)
    new[0, 0] = 0
    values, _, store = extend(TokenStore.empty(1, 8, 2, Codec("int8", 16)), new, Span.whole(1, 5))
    assert store.arrays[0].dtype == np.int8
    assert 0 < np.abs(values - new).max() <= np.abs(new).max() / 254 + 1e-6
    np.testing.assert_allclose(store.read(np.float32)[:, :5], values, rtol=1e-6)
    assert store.positions(np.array([5])).tolist() == [[0, 1, 2, 3, 4, EMPTY, EMPTY, EMPTY]]
