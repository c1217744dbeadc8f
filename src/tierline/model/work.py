"""How the work of a token grows with its position."""

from collections.abc import Iterable

from tierline.model.cached_operations import Attention, LatentAttention
from tierline.model.operations import Experts, Linear
from tierline.model.program import Program
from tierline.model.tensors import Weight

_ATTENTION_SLOWNESS = 2  # it multiplies at about half the rate of a linear layer


def _values(weights: Iterable[Weight]) -> int:
    return sum(part.rows * part.columns for weight in weights for part in weight.parts)


def token_work(program: Program) -> int:
    """The position at which attention takes about as long as the rest of a token's work."""
    fixed, per_position = 0, 0
    for op in program.body:
        match op:
            case Linear():
                fixed += _values([op.weight])
            case Experts():
                fixed += _values([op.gate_up[0], op.down[0]]) * op.router.experts_per_token
            case Attention(window=None) | LatentAttention():
                per_position += 2 * op.heads.queries * op.heads.size
    return max(1, fixed // max(1, _ATTENTION_SLOWNESS * per_position))
