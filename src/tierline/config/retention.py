"""A request's wishes for its cached blocks, in the shape that TensorRT-LLM gives them."""

from collections.abc import Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, ValidationError, model_validator

from tierline.config.fields import Block, describe
from tierline.errors import InputError


def _milliseconds(value: object) -> object:
    return value / timedelta(milliseconds=1) if isinstance(value, timedelta) else value


Priority = Annotated[int, Field(ge=0, le=100)]
Milliseconds = Annotated[float, Field(ge=0, le=1e14), BeforeValidator(_milliseconds)]


class _Arguments(Block):
    """Takes its fields by position too."""

    def __init__(self, /, *ordered: Any, **named: Any) -> None:
        names = list(type(self).model_fields)
        if len(ordered) > len(names) or named.keys() & names[: len(ordered)]:
            raise InputError(f"{type(self).__name__} takes {', '.join(names)}, each once")
        try:
            super().__init__(**dict(zip(names, ordered, strict=False)), **named)
        except ValidationError as failure:
            raise InputError(describe(failure)) from None


class TokenRangeRetentionConfig(_Arguments):
    token_start: NonNegativeInt = 0
    token_end: int | None = None  # not included; None for the end of the prompt
    priority: Priority = 35
    duration_ms: Milliseconds | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.token_end is not None and self.token_end <= self.token_start:
            raise ValueError(f"token_end ({self.token_end}) should be above token_start")
        return self


_Range = TokenRangeRetentionConfig


class KvCacheRetentionConfig(_Arguments):
    TokenRangeRetentionConfig: ClassVar[type[_Range]] = _Range

    token_range_retention_configs: Sequence[_Range] = ()
    decode_retention_priority: Priority = 35
    decode_duration_ms: Milliseconds | None = None

    @model_validator(mode="after")
    def _check_apart(self) -> Self:
        ranges = sorted(self.token_range_retention_configs, key=lambda r: r.token_start)
        for first, second in pairwise(ranges):
            if first.token_end is None or first.token_end > second.token_start:
                raise ValueError(f"two token ranges overlap at token {second.token_start}")
        return self
