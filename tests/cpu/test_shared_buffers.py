from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from upfold.backends.memory import share_buffers


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5), st.integers(1, 9)), max_size=30))
def test_tensors_share_a_buffer_only_if_never_alive_together(tensors):
    lifetimes = {str(i): (first, first + span) for i, (first, span, _) in enumerate(tensors)}
    groups = share_buffers(lifetimes, {str(i): size for i, (*_, size) in enumerate(tensors)})
    assert sorted(name for group in groups for name in group) == sorted(lifetimes)
    for group in groups:
        for earlier, later in combinations(sorted(map(lifetimes.get, group)), 2):
            assert earlier[1] < later[0]


def test_a_long_chain_needs_two_buffers():
    lifetimes = {str(step): (step, step + 1) for step in range(20_000)}
    assert len(share_buffers(lifetimes, dict.fromkeys(lifetimes, 1))) == 2
