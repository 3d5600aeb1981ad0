"""Draw activations.png and print the errors in activations.md. Run it as `python -m docs.draw_activations`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import minigrad as mg
from tests.activation_table import ACTIVATIONS, FLOATS, evaluate, exact, last_place, points


def worst_error(activation, dtype):
    """The largest error of a value: relative, or for half precision in units in the last place."""
    x = points(activation, dtype)
    got, want = evaluate(activation.functor, x, dtype)[0], exact(activation, x)[0]
    compared = (abs(want) >= 1e-30) & (abs(want) <= float(mg.finfo(dtype).max))
    got, want = got[compared], want[compared]
    return np.max(abs(got - want) / (last_place(want, dtype) if dtype.itemsize == 2 else abs(want)))


def main():
    figure = Figure(figsize=(11, 8), layout="constrained")
    for activation, axes in zip(ACTIVATIONS, figure.subplots(4, 5).flat, strict=True):
        reach = {"relu6": 8, "round": 0.4, "exp": 2}.get(activation.name, 4)
        x = np.linspace(0.02 if activation.name == "sqrt" else -reach, reach, 801)
        for curve, label in zip(evaluate(activation.functor, x, mg.float64), ("f", "df/dx")):
            axes.plot(x, curve, label=label)
        axes.set_title(activation.name)
        axes.grid(alpha=0.3)
        errors = [f"{worst_error(activation, dtype):{'.2f' if dtype.itemsize == 2 else '.0e'}}" for dtype in FLOATS]
        forms, saved = ", ".join(activation.functor.forms()), activation.functor._form(mg.float32)
        print(f"| {activation.name} | {forms} | {saved} | {' | '.join(errors)} |")
    figure.axes[0].legend()
    figure.savefig(Path(__file__).with_name("activations.png"), dpi=80)


if __name__ == "__main__":
    main()
