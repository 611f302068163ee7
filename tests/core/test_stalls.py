"""What counts as a sign of life in a silent worker."""

from memsafe._core import stalls
from memsafe._core.events import Activity
from memsafe._core.workers import Silence


def idle_since(*activities):
    silence = Silence(0)
    for now, activity in enumerate(activities):
        stalls._update(silence, activity, now)
    return silence.idle_since


def test_a_read_is_a_sign_of_life_unless_the_stack_dump_made_it():
    dumped = Activity(read_bytes=7, stack="here")
    assert idle_since(Activity(), Activity(read_bytes=7)) == 1
    assert idle_since(Activity(), dumped, dumped) == 0
    assert idle_since(Activity(), dumped, Activity(read_bytes=8, stack="here")) == 2
