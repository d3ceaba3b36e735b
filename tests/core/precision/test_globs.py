from fnmatch import fnmatchcase

from hypothesis import given
from hypothesis import strategies as st

from mpconsole.core.precision.globs import GlobSet, matcher


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", ".", "*", "?", "[a.]", "[!b]"]), max_size=6)),
    st.text("ab.", max_size=6),
)
def test_a_set_of_globs_finds_what_trying_each_would(parts, name):
    globs = ["".join(each) for each in parts]
    expected = [at for at, glob in enumerate(globs) if fnmatchcase(name, glob)]
    assert GlobSet(globs).matching(name) == expected


def test_a_set_of_globs_tries_only_the_likely_ones(monkeypatch):
    tried = []
    monkeypatch.setattr(
        "mpconsole.core.precision.globs.matcher", lambda g: tried.append(g) or matcher(g)
    )
    globs = GlobSet(f"*.layers.{n // 50}.mlp.experts.{n % 50}.*" for n in range(1000))
    assert globs.matching("model.layers.3.mlp.experts.7.up_proj") == [157]
    assert len(tried) == 1
