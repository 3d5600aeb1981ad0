"""`vmap` and `jvp` of every differentiable op, on the stand-in and on a real GPU."""

import minigrad as mg
from tests.test_func import check_jvp, check_vmap, every_row
from tests.test_index_gradients import WEIGHTS, gradient


@every_row
def test_vmap_is_a_loop(row, gpu):
    check_vmap(row, gpu.name)


@every_row
def test_jvp_is_the_finite_difference(row, gpu):
    check_jvp(row, gpu.name)


def test_gradients_of_indices_are_added_in_place(gpu):
    def loss(x):
        return (x[1] * x[[0, 0, -1]] * x[:3] * x[[1, 2, 1]] + x[2]).sum()

    x = mg.tensor(WEIGHTS)
    mg.testing.assert_close(gradient(loss, mg, x.to(gpu.name)).cpu(), gradient(loss, mg, x))
