"""The memory formulas against XLA's CPU compiler."""

import pytest
from support import MEMORY_CASES, device_for, formula_errors, point_of

from tokattn.measure import programs


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("model", "context", "batch", "settings"), MEMORY_CASES, ids=str)
def test_within_a_tenth(dtype, model, context, batch, settings):
    errors = formula_errors(model, context, batch, "cpu", dtype=dtype, layers=4, **settings)
    assert errors == pytest.approx((0, 0), abs=0.1)


@pytest.mark.parametrize("attention", ["sliding", "linear"])
@pytest.mark.slow
def test_what_a_prefill_holds_does_not_grow_with_the_depth(attention):
    shallow, deep = (
        programs.prefill(
            point_of("tiny", 65536, 1, "cpu", layers=layers, attention=attention), device_for("cpu")
        )
        for layers in (2, 6)
    )
    assert deep.added_bytes < 1.05 * shallow.added_bytes
