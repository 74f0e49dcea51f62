from shardpipes.state.clock import EpochClock


def test_counting_goes_on_from_a_name():
    clock = EpochClock()
    assert [clock.take(), clock.take()] == [0, 1]
    clock.name(7)
    assert (clock.pending, clock.take(), clock.pending, clock.take()) == (True, 7, False, 8)


def test_a_pass_that_ends_late_leaves_a_named_epoch_next():
    clock = EpochClock(3)
    clock.name(9)
    clock.count(3)
    assert clock.upcoming == 9


def test_a_resumed_epoch_is_followed_by_the_later_of_the_two():
    clock = EpochClock()
    clock.resume(4, due=0)
    assert clock.upcoming == 5
    clock.resume(4, due=8)
    assert clock.upcoming == 8


def test_a_follower_hears_of_each_naming_once():
    clock, other = EpochClock(), EpochClock(2)
    clock.follow(other)
    assert clock.news() == []
    other.name(2)
    assert [clock.news(), clock.news()] == [[2], []]
