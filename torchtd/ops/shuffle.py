"""A random order without a sort, of which any one place can be computed alone."""

from torch import Tensor

from torchtd.ops.noise import Noise


def shuffled(group: Tensor, member: Tensor, groups: int, size: int, key: Noise) -> Tensor:
    """Deal the numbers below `groups * size` into groups at random, and give this member of this group.

    It is a Feistel network of three rounds. Each round shifts one coordinate by a hash of the other, and so can be
    undone. `key` must be the same for the whole deal, and come from `Noise.branch`, since its later steps are used.
    """
    group = (group + key.after(member).integer(groups, "first round")) % groups
    member = (member + key.after(group).integer(size, "second round")) % size
    group = (group + key.after(member).integer(groups, "third round")) % groups
    return group * size + member
