import functools
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from memsafe import profile
from memsafe._tools.profile.advice import hot_spot
from memsafe._tools.profile.lines import HotLine
from memsafe._tools.profile.transforms import TransformClock, TransformTime
from tests.tools.profile.test_profile import TIME_LIMIT
from tests.tools.recommend.datasets import Rows


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(this, value):  # The name `self` is only a custom.
        for transform in this.transforms:
            value = transform(value)
        return value


class Wait(torch.nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, value):
        time.sleep(self.seconds)
        return value


def to_seconds(_, seconds):
    return seconds


def test_each_transform_gets_its_own_time_whatever_kind_of_callable_it_is():
    inner = torch.nn.Sequential(Wait(0), Wait(0.02))
    pipeline = Compose(Wait(0.01), inner, functools.partial(to_seconds, seconds=0.01), time.sleep, lambda _: 0)
    found = profile(DataLoader(Rows(10_000, fetch=pipeline), 2), TIME_LIMIT)
    names = ["Wait", "Sequential", "Wait", "Wait", "to_seconds", "sleep", "<lambda>"]
    assert [each.name for each in found.transforms] == names and found.transforms[3].position == (1, 1)
    assert [each.share for each in found.transforms] == pytest.approx([0.25, 0.5, 0, 0.5, 0, 0.25, 0], abs=0.12)
    assert found.transforms[3].seconds > 0.012 and "Sequential" in str(found)


def running_in(build, call):
    """What is found in the stack of a callback, around which `build` makes a pipeline."""
    clock = TransformClock()

    def look(value, **_):
        frames = [sys._getframe(1)]
        while frames[0].f_code is not call.__code__:
            frames.insert(0, frames[0].f_back)
        clock.add(frames, 1.0)
        return value

    call(build(look))
    return [(each.position, each.name) for each in clock.times(1.0) if each.share]


def test_a_nested_transform_of_albumentations_is_found(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    a = pytest.importorskip("albumentations")
    found = running_in(
        lambda look: a.Compose([a.HorizontalFlip(), a.OneOf([a.Lambda(image=look)], p=1)]),
        lambda pipeline: pipeline(image=np.zeros((4, 4, 3), np.uint8)),
    )
    assert found == [((1,), "OneOf"), ((1, 0), "Lambda")]


def test_a_transform_of_monai_is_found():
    m = pytest.importorskip("monai.transforms")
    found = running_in(
        lambda look: m.Compose([m.Flipd("x", 0), m.Lambdad("x", look)]),
        lambda pipeline: pipeline({"x": torch.ones(1, 4)}),
    )
    assert found == [((1,), "Lambdad")]


@pytest.mark.parametrize(("inside", "place"), [("filters.blur", "the transform Blur"), (None, "data.py:7")])
def test_the_advice_names_the_transform_unless_the_line_is_the_users_own_work(inside, place):
    shares = ("Crop", (0,), 0.3), ("OneOf", (1,), 0.6), ("Blur", (1, 0), 0.4), ("Noise", (1, 1), 0.2)
    assert hot_spot([HotLine("data.py", 7, 0.9, inside)], [TransformTime(*each) for each in shares]).place == place
