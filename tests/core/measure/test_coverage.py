from msgspec.structs import replace

from mpconsole.core.measure.protocol import cast_warnings, emulation_notes, unmodelled_flags
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.targets import load_target


def parsed(*labels):
    return map(Precision.parse, labels)


def test_dtypes_alone_need_no_note():
    assert emulation_notes(parsed("accurate:w=bfp4", "accurate:w=nvfp4:a=nvfp4")) == []


def test_only_bfp4_that_the_device_casts_is_warned_of():
    shipped = load_target("tt-xla")
    typecasting = replace(shipped, device_casts=("bfp8", "bfp_bf4"))
    assert cast_warnings(shipped, [shipped.high, shipped.low]) == []
    assert cast_warnings(typecasting, [shipped.high]) == []
    (warning,) = cast_warnings(typecasting, [shipped.high, shipped.low])
    assert "--round" in warning


def test_fidelity_is_called_approximate_and_other_flags_unmodelled():
    labels = ("LoFi+l1acc", "HiFi2+fp32+approx+fullsync")
    assert unmodelled_flags(parsed(*labels)) == ["approx", "fullsync"]
    approximate, unmodelled = emulation_notes(parsed(*labels))
    assert "approximately" in approximate
    assert "approx, fullsync" in unmodelled
