"""The memory formulas against XLA's GPU compiler."""

import pytest
from support import MEMORY_CASES, formula_errors

pytestmark = pytest.mark.target


@pytest.mark.parametrize(("target", "dtype"), [("h100", "bfloat16"), ("t4", "float16"), ("h100", "float32")])
@pytest.mark.parametrize(("model", "context", "batch", "settings"), MEMORY_CASES, ids=str)
def test_within_a_tenth(target, dtype, model, context, batch, settings):
    errors = formula_errors(model, context, batch, target, dtype=dtype, layers=2, **settings)
    assert errors == pytest.approx((0, 0), abs=0.1)
