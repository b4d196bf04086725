import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcast import RollcastError
from rollcast.core.expressions import Expression
from rollcast.tasks.signals import bound_to

NAMES, VALUES = ["a", "in", "T [°C]"], [[4.0, -2.0, 20.0]]


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2 * a ** 2 / 8 - -in", 3),
        ("-a ** 2", -16),
        (" `T [°C]` * 1e-1\n + T", 22),
        ("sqrt(a) + abs(in) + sign(in) + exp(0) + log(1) + sin(0) + cos(0) + tanh(0)", 5),
        ("min(a, in, 0) * max(a, 5)", -10),
        ("(in < 0 <= a) + (a == 4) + (a != 4) + (a > 5) - (a >= 4)", 1),
    ],
)
def test_it_computes_what_is_written(xp, text, value):
    assert bound_to(text, NAMES)(xp.array(VALUES)).tolist() == pytest.approx([value])


@pytest.mark.parametrize(
    ("text", "why", "place"),
    [
        ("a ^ 2", "a power is written", 3),
        ("2a", "a product needs its", 2),
        ("a + * 2", "invalid syntax", 5),
        ("a + open(a)", "the functions are", 5),
        ("a.real", "only numbers", 1),
        ("__import__('os')", "only numbers", 12),
        ("a[0]", "only numbers", 2),
        ("1 + sqrt(a, a)", "sqrt takes one", 5),
        ("a * 1e99", "too large", 5),
        ("a+" * 300 + "a", "limited to 500", 501),
        ("-" * 200 + "a", "depth", 102),
    ],
)
def test_an_error_points_at_the_place(text, why, place):
    with pytest.raises(RollcastError, match=f"{why}.* at character {place}:"):
        Expression(text)


@given(st.lists(st.sampled_from([*"a1.+-*/()<=,e` _\0é", "**", "min", "if"])).map("".join))
def test_any_text_is_an_expression_or_is_refused(text):
    try:
        names = Expression(text).names
    except RollcastError as error:
        assert "^" in str(error)  # noqa: PT017
    else:
        assert all(name in text for name in names)
