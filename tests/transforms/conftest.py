import pytest

from minigrad.transforms.replay import Replay


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with every replay, since a call that falls back to the plain function is right anyway."""
    seen, original = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda self, *args: (seen.append(self), original(self, *args))[1])
    return seen
