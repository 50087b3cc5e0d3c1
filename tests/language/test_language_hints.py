"""A "did you mean" gives the right name, or there is none."""

import re

import pytest
from language_support import opdef

import opgen
from opgen.language import folder

ENUM = "{m: {type: enum, choices: [mean, sum, bilinear]}, beta1: {type: float}}"
# In each place, the words that are tried: `word>meant`, or a bare one that gets no guess.
PLACES = {
    opdef("y = §(x)"): "topk sort flip prod std median fmax log10 exp10 erfinv erfcx cot "
    "sub sinc softmin relu5 dropout4d expm sigmod>sigmoid sqaure>square "
    "LayerNorm>layer_norm logsoftmax>log_softmax clamp>clip expit>sigmoid tahn>tanh "
    "take_along_axis>gather index_add>scatter xor>bitwise_xor",
    opdef("y = np.§(x)"): "sort fmod logical_xor nanmax rand maximun>maximum",
    opdef("y = x * np.§"): "tau newaxis float128 PI>pi",
    opdef("y = cast(x, §)"): "float8_e4m3 float8 int4 complex64 flaot16>float16 bf16>bfloat16",
    opdef("y = x * §", attrs=ENUM): "z phi tan beta2 X>x bta1>beta1 true>True NaN>nan",
    opdef("y = x * (m == '§')", attrs=ENUM): "min median linear Mean>mean",
    opdef("y = x", outputs="{y: {dtype: §}}"): "float8_e4m3 float128 int4 uint4 "
    "complex64 half>float16 double>float64 long>int64",
    opdef("y = x", attrs="{p: {type: §}}"): "list str floats>float integer>int",
    opdef("y = x") + "§: 1": "params shapes format input>inputs attributes>attrs",
}


def guess(action, text):
    with pytest.raises(opgen.OpdefError) as caught:
        action(text)
    return "".join(re.findall("did you mean `(.*)`", str(caught.value)))


@pytest.mark.parametrize(("text", "words"), PLACES.items(), ids=range(len(PLACES)))
def test_in_an_opdef(text, words):
    expected = dict(pair.partition(">")[::2] for pair in words.split())
    assert {word: guess(opgen.loads, text.replace("§", word)) for word in expected} == expected


def test_for_the_name_of_an_op():
    expected = {"topk": "", "tan": "", "adam": "", "batch_norm": "", "rmsnorm": "rms_norm"}
    assert {word: guess(folder.find, word) for word in expected} == expected
