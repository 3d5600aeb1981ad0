"""Names for the kinds of values that a type checker cannot pin down. See also `Arg`, `Array` and `Tree`."""

from collections.abc import Callable
from typing import Any, TypeAlias

#: A function of the user's, such as a hook, an activation or one that a transform wraps.
UserFunction: TypeAlias = Callable[..., Any]
#: Named settings: a parameter group, a configuration, or the contents of a JSON file.
Settings: TypeAlias = dict[str, Any]
#: Tensors and plain values by name, as `state_dict` gives them.
StateDict: TypeAlias = dict[str, Any]
#: What a tensor can be made from: a number, nested sequences of them, an array or another tensor.
Data: TypeAlias = Any
#: What may stand between the brackets of an index.
Index: TypeAlias = Any
