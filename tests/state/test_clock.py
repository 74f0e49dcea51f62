from shardpipes.state.clock import EpochClock


def test_counting_continues_from_a_set_epoch():
    clock = EpochClock()
    assert [clock.take(), clock.take()] == [0, 1]
    clock.set_epoch(7)
    assert (clock.pending, clock.take(), clock.pending, clock.take()) == (True, 7, False, 8)


def test_a_pass_that_ends_late_leaves_a_set_epoch_next():
    clock = EpochClock(3)
    clock.set_epoch(9)
    clock.count(3)
    assert clock.upcoming == 9


def test_a_resumed_epoch_is_followed_by_the_later_of_the_two():
    clock = EpochClock()
    clock.resume(4, due=0)
    assert clock.upcoming == 5
    clock.resume(4, due=8)
    assert clock.upcoming == 8


def test_a_follower_hears_of_each_set_epoch_once():
    clock, other = EpochClock(), EpochClock(2)
    clock.follow(other)
    assert clock.poll_followed() == []
    other.set_epoch(2)
    assert [clock.poll_followed(), clock.poll_followed()] == [[2], []]
