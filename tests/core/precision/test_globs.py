from fnmatch import fnmatchcase
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from mpconsole.core.precision.globs import GlobSet, exact_globs, matcher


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


NAMES = [
    f"{stack}.{layer}.{inner}fc{number}"
    for stack, layer, inner, number in product(
        ("blocks", "decoder.blocks"), (0, 1, 2, 4, "01", 10, 11, 21), ("", "x."), (1, 2, 12)
    )
]


@given(st.lists(st.sampled_from(NAMES), unique=True, max_size=60))
def test_exact_globs_match_their_names_once_and_no_others(names):
    globs = exact_globs(names)
    assert sorted(n for glob in globs for n in NAMES if fnmatchcase(n, glob)) == sorted(names)


def test_exact_globs_are_few():
    names = [f"blocks.{layer}.fc{number}" for layer in range(32) for number in (1, 2)]
    assert exact_globs(names) == [
        "blocks.[0-9].fc[12]",
        "blocks.[12][0-9].fc[12]",
        "blocks.3[01].fc[12]",
    ]
