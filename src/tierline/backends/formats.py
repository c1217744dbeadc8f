"""Which of a checkpoint's quantised formats some weights are in, for reports and notices."""

from collections import Counter
from collections.abc import Iterable

from tierline.model.tensors import Weight
from tierline.weights.source import WeightSource


def formats_of(weights: Iterable[Weight], source: WeightSource) -> tuple[str, ...]:
    """The one with most values comes first."""
    counts: Counter[str] = Counter()
    for part in (part for weight in weights for part in weight.parts):
        if quantization := source.quantization_of(part):
            counts[quantization.name] += part.rows * part.columns
    return tuple(name for name, _ in counts.most_common())
