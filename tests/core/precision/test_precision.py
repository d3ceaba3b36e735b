import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpconsole.core.policies import InputError, Precision
from mpconsole.core.precision.formats import FIDELITIES, number_format, number_formats

dtypes = st.sampled_from([entry.name for entry in number_formats()])
flags = [st.booleans()] * 4
precisions = st.builds(Precision, st.sampled_from(FIDELITIES), *flags, dtypes, dtypes)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("hifi2+l1acc+FP32:w=bfp8", "HiFi2+fp32+l1acc:w=bfloat8_b:a=bfloat16"),
        ("HiFi3", "HiFi3:w=bfloat16:a=bfloat16"),
        ("accurate", "HiFi4+fp32:w=bfloat16:a=bfloat16"),
        ("BALANCED", "HiFi2+fp32:w=bfloat16:a=bfloat16"),
        ("fast", "LoFi:w=bfloat8_b:a=bfloat16"),
        ("fast+approx:w=bfp4", "LoFi+approx:w=bfloat4_b:a=bfloat16"),
        (
            " lofi + fullsync : ACT = Fp32 : Weights = BFP_BF4 ",
            "LoFi+fullsync:w=bfloat4_b:a=float32",
        ),
        ("HiFi4:activations=fp8:w=nvfp4", "HiFi4:w=nvfp4:a=fp8_tensor"),
    ],
)
def test_label_is_canonical(text, label):
    assert Precision.parse(text).label == label


@settings(derandomize=True, deadline=None)
@given(precisions)
def test_both_spellings_parse_back(precision):
    assert Precision.parse(precision.label) == precision == Precision.parse(precision.short)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("HiFi5", "'HiFi5'"),
        ("LoFi+turbo", "flag 'turbo'"),
        ("LoFi:x=bf16", "option 'x'"),
        ("LoFi:w=int9", "dtype 'int9'"),
        ("LoFi:bfp4", "as in w=bfp8"),
        ("bfp4", "HiFi2+fp32:w=bfp4"),
        ("LoFi:w=bfp4:weights=bfp8", "two dtypes"),
        ("", "starts with a fidelity"),
    ],
)
def test_errors_name_the_part(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Precision.parse(text)


def test_block_floats_count_their_exponent():
    assert number_format("bfp_bf8").bytes_of(16) == 17
    assert number_format("BFP4").bytes_of(16) == 9


def test_ttnn_has_no_nvidia_dtypes():
    with pytest.raises(InputError, match="ttnn has no dtype nvfp4"):
        Precision.parse("LoFi:w=nvfp4").weight_dtype()


def test_public_packages_import_nothing_heavy():
    code = "import sys, mpconsole.core.policies, mpconsole.core.layers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "textual", "rich", "numpy", "ttnn"} & set(loaded)
