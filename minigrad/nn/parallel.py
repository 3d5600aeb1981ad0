"""The wrapper that trains one model in several processes."""

from collections.abc import Iterator, Sequence
from typing import Any

from .. import tape
from ..engine.trees import leaves, map_leaves
from ..runtime.interrupts import block
from ..runtime.naming import device
from ..tensors.grad_mode import is_grad_enabled
from ..tensors.tensor import Tensor
from .module import Module

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Module):
    """Starts every rank from the weights of rank 0, and averages the gradients after each backward through its output.

    Unused parameters are always allowed, and the options that only tune PyTorch's communication change nothing.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: object = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        *,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        from .. import distributed

        super().__init__()
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError(f"DistributedDataParallel: a process has one device, not {device_ids}")
        self.module, self.device_ids, self.broadcast_buffers = module, device_ids, broadcast_buffers
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        distributed.broadcast_parameters(module)

    @block
    def no_sync(self) -> Iterator[None]:
        """Leave the gradients of the forward passes in this block unaveraged until the next one outside it."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from .. import distributed

        if self.device_ids:
            where = device("cuda", first) if isinstance(first := self.device_ids[0], int) else first
            args, kwargs = map_leaves(lambda x: x.to(where) if isinstance(x, Tensor) else x, (args, kwargs))
        if distributed.get_world_size() == 1:
            return self.module(*args, **kwargs)
        if self.broadcast_buffers and self.require_forward_param_sync:
            for buffer in self.module.buffers():
                distributed.broadcast(buffer)
        output = self.module(*args, **kwargs)
        self.require_forward_param_sync = is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            tensors = [x for x in leaves(output) if isinstance(x, Tensor)]
            if not tensors:
                raise TypeError(f"DistributedDataParallel: found no tensor in the output, a {type(output).__name__}")
            for x in tensors:
                if x.requires_grad:
                    x.register_hook(lambda _: tape.after_backward(self._average))
        return output

    def _average(self) -> None:
        from .. import distributed

        distributed.average_gradients([p for p in self.module.parameters() if p.requires_grad])
