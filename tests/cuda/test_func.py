"""`vmap` and `jvp` of every differentiable op, on the stand-in and on a real GPU."""

from tests.test_func import check_jvp, check_vmap, every_row


@every_row
def test_vmap_is_a_loop(row, gpu):
    check_vmap(row, gpu.name)


@every_row
def test_jvp_is_the_finite_difference(row, gpu):
    check_jvp(row, gpu.name)
