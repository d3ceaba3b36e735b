from mpconsole.core.measure.protocol import emulation_notes, unmodelled_flags
from mpconsole.core.precision.formats import Precision


def parsed(*labels):
    return map(Precision.parse, labels)


def test_dtypes_alone_need_no_note():
    assert emulation_notes(parsed("accurate:w=bfp4", "accurate:w=nvfp4:a=nvfp4")) == []


def test_fidelity_is_called_approximate_and_other_flags_unmodelled():
    labels = ("LoFi+l1acc", "HiFi2+fp32+approx+fullsync")
    assert unmodelled_flags(parsed(*labels)) == ["approx", "fullsync"]
    approximate, unmodelled = emulation_notes(parsed(*labels))
    assert "approximately" in approximate
    assert "approx, fullsync" in unmodelled
