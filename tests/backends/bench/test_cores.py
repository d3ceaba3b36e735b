import os
import sys

import pytest

from mpconsole.backends.bench.cores import cores_of_rank, cores_to_bind, on_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds threads")


def test_threads_are_bound_only_if_they_fill_the_host_and_the_user_has_placed_none(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {6, 4})
    assert cores_to_bind({}) == cores_to_bind({"OMP_NUM_THREADS": "2"}) == [4, 6]
    for env in ({"OMP_NUM_THREADS": "1"}, {"OMP_PROC_BIND": "false"}, {"KMP_AFFINITY": "compact"}):
        assert cores_to_bind(env) == []


def test_ranks_never_share_the_one_core_to_which_the_first_is_bound():
    assert [cores_of_rank(rank, 2, [4, 6]) for rank in range(2)] == [[4], [6]]
    assert cores_of_rank(0, 3, [4, 6]) == [4, 6]
    assert cores_of_rank(0, 1, [4, 6]) == cores_of_rank(1, 2, []) == []


def test_a_rank_gets_its_cores_back():
    before = os.sched_getaffinity(0)
    with on_cores([min(before)]):
        assert os.sched_getaffinity(0) == {min(before)}
    assert os.sched_getaffinity(0) == before
