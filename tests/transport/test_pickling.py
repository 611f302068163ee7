import collections
import io
import pickle
import threading
import types

import pytest

from memsafe._transport import pickling


class Handle:
    pass


class Subhandle(Handle):
    pass


def round_trip(value, **options):
    file = io.BytesIO()
    by_value = pickling.dump(value, file, {"dataset": value}, **options)
    return pickle.loads(file.getvalue()), by_value


def test_only_what_has_no_name_goes_by_value():
    assert round_trip([Handle, len]) == ([Handle, len], False)
    (filler, function), by_value = round_trip([bytes(1 << 20), lambda: 7])
    assert (len(filler), function(), by_value) == (1 << 20, 7, True)


@pytest.mark.parametrize("by_value", [False, True])
def test_reducers_and_the_override_serve_both_ways(by_value):
    def override(value):
        return (str, ("overridden",)) if isinstance(value, Subhandle) else NotImplemented

    options = {"reducers": {Handle: lambda _: (str, ("reduced",))}, "reducer_override": override}
    assert round_trip([Handle(), Subhandle()], by_value=by_value, **options)[0] == ["reduced", "overridden"]


def test_the_member_to_blame_is_named_by_its_path():
    dataset = types.SimpleNamespace(rows=[1, 2], parts=collections.OrderedDict(a=[None, threading.Lock()]))
    dataset.parts["a"][0] = dataset
    with pytest.raises(pickling.CannotPickle) as caught:
        round_trip(dataset)
    assert caught.value.path == "dataset.parts['a'][1]" and "lock" in str(caught.value.error)
