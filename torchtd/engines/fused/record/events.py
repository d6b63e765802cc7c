"""The kinds of event on a tape: torch's operators, and the `primitives` of the same names.

A primitive's results are blank tensors, to which lowering gives values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchtd.ops.primitives import Hash


class Operator(NamedTuple):
    """A call of one of torch's operators that depends on the state."""

    func: Any
    name: str  # without the underscore of an in-place form
    args: Sequence[Any]
    kwargs: dict[str, Any]
    in_place: bool
    result: Any


class Adopt(NamedTuple):
    """A constant is about to be changed by an operator, and depends on the state from then on."""

    tensor: Tensor
    before: Tensor  # its whole storage


class Refuse(NamedTuple):
    """Recording stopped here. Lowering may find an earlier cause."""

    cause: str


class When(NamedTuple):
    mask: Tensor


class Repeat(NamedTuple):
    rounds: Tensor
    rare: bool
    most: int | None
    number: Tensor
    going: Tensor


class Across(NamedTuple):
    size: int
    where: Tensor
    place: Tensor


class Each(NamedTuple):
    lists: Sequence[Tensor]  # the length, the keys and the columns
    size: int
    where: Tensor
    entry: Sequence[Tensor]  # the key and the columns


class End(NamedTuple):
    """Closes the last scope. An `Each` ends with the entry's new columns, and whether it stays."""

    columns: Sequence[Tensor] = ()
    stays: Tensor | None = None


class Find(NamedTuple):
    lists: Sequence[Tensor]
    size: int
    key: Tensor
    where: Tensor
    place: Tensor


class MakeRoom(NamedTuple):
    tensors: Sequence[Tensor]  # the length comes first


class Grown(NamedTuple):
    """In the array form, a list may just have gained a key."""

    lists: Sequence[Tensor]
    size: int


class Carry(NamedTuple):
    """In the array form, a tensor that is not part of the state carries over from round to round of a loop."""

    tensor: Tensor


class InRange(NamedTuple):
    unchecked: Tensor
    size: int
    message: str
    safe: Tensor


class Hashed(NamedTuple):
    function: Hash
    number: Tensor
    constants: Sequence[int]
    result: Tensor


class Shortcut(NamedTuple):
    applies: Tensor
    quick: Tensor
    general: Tensor
    either: Tensor


Opener = When | Repeat | Across | Each
Event = Operator | Adopt | Refuse | Opener | End | Find | MakeRoom | Grown | Carry | InRange | Hashed | Shortcut
