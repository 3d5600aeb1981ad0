"""What a training loop needs in order to stop at any time and go on later."""

import contextlib
import signal
import tempfile

import minigrad as mg
from minigrad import distributed


def claim_folder(folder):
    """Find out before the training, and not after it, whether the model can be saved here."""
    if (folder / "config.json").exists():
        raise ValueError(f"{folder} already holds a model; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


class Checkpoint:
    """One file with the state of `parts` (the model, optimizer and so on), the random state and the losses so far.

    `settings` describes the run. A run with other settings is refused, as it could not end where this one would.
    """

    def __init__(self, path, settings, **parts):
        self.path, self.settings, self.parts = path, settings, parts

    def save(self, losses):
        if self.path and distributed.get_rank() == 0:
            state = {name: part.state_dict() for name, part in self.parts.items()}
            mg.save({**state, "rng": mg.get_rng_state(), "losses": losses, "settings": self.settings}, self.path)

    def restore(self, unstated=None):
        """Load everything, and return the losses so far. `unstated` has the settings that older files may lack."""
        state = mg.load(self.path)
        if not isinstance(state, dict) or state.keys() != {*self.parts, "rng", "losses", "settings"}:
            raise ValueError(f"{self.path} is not a checkpoint of this example")
        for name, value in self.settings.items():
            if (saved := {**(unstated or {}), **state["settings"]}.get(name)) != value:
                raise ValueError(f"{self.path} is from a run with {name} {saved}, but this one has {value}")
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        mg.set_rng_state(state["rng"])
        return state["losses"]


@contextlib.contextmanager
def deferred_interrupts():
    """Hold back Ctrl-C and SIGTERM, which could strike with half of the weights updated.

    Gives a function that tells whether one has come. All ranks get the same answer, and so stop at the same step.
    """
    received = []

    def interrupted():
        anywhere = mg.tensor(bool(received))
        distributed.all_reduce(anywhere, "max")
        return anywhere.item()

    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, frame: received.append(number)) for number in numbers]
    try:
        yield interrupted
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)
