import numpy as np
import pytest

from streamnb.model.input import values
from streamnb.model.input.encoding import encode_column
from streamnb.model.input.feature import Feature


@pytest.mark.parametrize("declared", [False, True])
def test_many_categories_are_coded_as_each_is_alone(declared):
    odd = [*values.PLACEHOLDERS, "NULL", "True", "0", "7.00", "-7.0", "7.50", " a", "a\n", "é"]
    odd += ["x" * 256, "x" * 257, None, 7, 1.5, True]
    column, feature = (
        [*(f"u{n}" for n in range(100)), *odd] * 2,
        Feature("c", "categorical", declared),
    )
    in_bulk, alone = {}, {}
    codes, refusals = encode_column([*column, [], "\ud800"], feature, in_bulk)
    np.testing.assert_array_equal(codes[:-2], [feature.code(each, alone) for each in column])
    assert (in_bulk, list(refusals)) == (alone, [len(column), len(column) + 1])
