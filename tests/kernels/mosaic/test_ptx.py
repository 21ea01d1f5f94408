import pytest

from pallas_kernels.mosaic import ptx

WORDS = {"out": 2, "x": 12, "x_scale": 1}


def test_operands_are_numbered_word_by_word_in_their_order():
    text = "fma.rn.f32 $out[1], $x[10], $x_scale, $x[1];  // Not $this.\nmov.b32 $out[0], $x_scale[0];"
    assert ptx.number_operands(text, WORDS) == "fma.rn.f32 $1, $12, $14, $3;  \nmov.b32 $0, $14;"


@pytest.mark.parametrize("operand", ["$y", "$x", "$x[12]", "$3"])
def test_an_operand_that_is_not_one_known_word_is_refused(operand):
    with pytest.raises(ValueError, match="is not one word of the operands"):
        ptx.number_operands(f"mov.b32 $out[0], {operand};", WORDS)
