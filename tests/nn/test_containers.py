import collections
import sys

import pytest

import minigrad as mg
from minigrad import nn


def lines_run(work):
    events, previous = [], sys.gettrace()

    def trace(*event):
        events.append(event)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return len(events)


@pytest.mark.parametrize("kind", [nn.ModuleList, nn.Sequential, nn.ParameterList, nn.ModuleDict, nn.ParameterDict])
def test_one_member_is_reached_without_a_loop_over_the_others(kind):
    def lines(count):
        members, new = kind(), (lambda: nn.Parameter(mg.ones(1))) if "Parameter" in kind.__name__ else nn.Identity
        if "Dict" in kind.__name__:
            members.update({f"key{index}": new() for index in range(count)})
            return lines_run(lambda: (members["key5"], "key7" in members, "other" in members))
        members.extend(new() for _ in range(count))
        middle = count // 2
        return lines_run(
            lambda: (members[middle], members[-2], len(members), members.append(new()), members.__setitem__(3, new()))
        )

    assert lines(200) == lines(10)


def test_members_are_indexed_as_in_pytorch(torch):
    def widths(lib):
        def layers(count):
            return [lib.nn.Linear(1, width + 1) for width in range(count)]

        flagged, named = lib.nn.ModuleList(layers(2)), lib.nn.Sequential(*layers(2))
        flagged.frozen = True
        flagged.extend(layers(2))
        named.add_module("head", lib.nn.Linear(1, 9))
        swapped = lib.nn.Sequential(collections.OrderedDict(zip("0213", layers(4))))
        gaps = lib.nn.Sequential(*layers(1), None, *layers(2)), lib.nn.ModuleList([None, *layers(2)])
        found = []
        for each in flagged, named, named[1:], swapped, *gaps, lib.nn.ModuleList(), lib.nn.Sequential():
            found.append([each[index] and each[index].out_features for index in range(-len(each), len(each))])
            for index in len(each), -len(each) - 1:
                with pytest.raises(IndexError):
                    each[index]
        return found

    assert widths(mg) == widths(torch)


def test_a_dict_has_only_its_members():
    members = nn.ModuleDict({"a": nn.ReLU()})
    assert ["a" in members, "training" in members, 0 in members] == [True, False, False]
    with pytest.raises(KeyError, match="training"):
        members["training"]
