"""`matmul.allow_tf32` is `minigrad.cuda.allow_tf32` as an attribute."""

from .. import cuda


class _Matmul:
    __slots__ = ()
    allow_tf32 = property(lambda _: cuda.is_tf32_allowed(), lambda _, enabled: cuda.allow_tf32(bool(enabled)))


matmul = _Matmul()
