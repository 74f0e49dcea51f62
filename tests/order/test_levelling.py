"""The arithmetic that levels an uncounted pipe's last steps."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shardpipes.order.levelling import WHOLE, batches_to_give, closing_step, handed_over


def played(sizes, batch_size, remainder):
    """Each step's batches. A sample is (rank, batch, index), and a whole batch holds one."""
    left = [
        [(size, [(rank, batch, n) for n in range(size or 1)]) for batch, size in enumerate(own)]
        for rank, own in enumerate(sizes)
    ]
    steps, repeats = [], 0
    while any(left):
        now = [[size and len(samples) for size, samples in own] for own in left]
        step = closing_step(now, len(steps), batch_size, remainder)
        batches = [
            [
                sample
                for owner, at, start, stop in pieces
                for sample in left[owner][at][1][start:stop]
            ]
            for pieces in step.batches
        ]
        steps.append(batches)
        repeats += len(step.repeating)
        if not all(batches):
            break
        gone = {sample for batch in batches for sample in batch}
        for own in left:
            for _, samples in own:
                rest = [sample for sample in samples if sample not in gone]
                assert rest == samples[len(samples) - len(rest) :]  # a state counts a prefix
                samples[:] = rest
            own[:] = [entry for entry in own if entry[1]]
    return steps, repeats


@st.composite
def pools(draw, least=WHOLE):
    batch_size = draw(st.integers(2, 6))
    own = st.lists(st.integers(least, batch_size), max_size=5)
    return draw(st.lists(own, min_size=2, max_size=7)), batch_size


@given(pools(), st.booleans(), st.sampled_from(["keep", "pad", "drop"]))
def test_no_sample_is_lost_or_repeated_unless_the_remainder_says_so(pool, joins, remainder):
    sizes, batch_size = pool
    steps, repeats = played(sizes, batch_size if joins else None, remainder)
    seen = Counter(sample for step in steps for batch in step for sample in batch)
    total = sum(size or 1 for own in sizes for size in own)
    assert all(len(batch) <= batch_size for step in steps for batch in step)
    assert all(all(step) for step in (steps if remainder == "pad" else steps[:-1]))
    assert seen.total() - len(seen) == repeats < (len(sizes) if remainder == "pad" else 1)
    assert total - len(seen) < (len(sizes) if remainder == "drop" else 1)
    if not joins:
        assert all(len({sample[:2] for sample in batch}) <= 1 for step in steps for batch in step)


@given(pools(least=1))
def test_a_sample_for_each_rank_is_enough_for_equal_steps(pool):
    sizes, batch_size = pool
    steps, repeats = played(sizes, batch_size, "pad")
    assert (repeats == 0) == (not 0 < sum(map(sum, sizes)) < len(sizes))
    assert len(steps) <= -(-sum(map(len, sizes)) // len(sizes))


def test_the_last_steps_are_cut_as_for_a_counted_pipe():
    steps, _ = played([[4, 4, 1], [2]], 4, "keep")
    assert [list(map(len, step)) for step in steps] == [[4, 2], [4, 1]]
    steps, _ = played([[4, 4], [1]], 4, "keep")
    assert [list(map(len, step)) for step in steps] == [[4, 3], [1, 1]]


@given(st.lists(st.integers(0, 6), min_size=2, max_size=8), st.integers(0, 20))
def test_a_rank_keeps_its_own_next_batch_and_gives_only_those_after_it(counts, step):
    given = batches_to_give(counts, step)
    assert sum(given) == min(sum(counts), len(counts))
    batches = handed_over(given).batches
    assert all(batches[rank][0][:2] == (rank, 0) for rank, count in enumerate(counts) if count)
    delivered = sorted(batch[0][:2] for batch in batches if batch)
    assert delivered == [(rank, at) for rank, count in enumerate(given) for at in range(count)]
