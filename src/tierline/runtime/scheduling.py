"""How the settings shape the scheduler's steps, for an engine and for its simulation alike."""

from tierline.config.settings import Settings
from tierline.config.step_time import StepTime, parse_step_time
from tierline.core.step import Policy
from tierline.engine.pacing import Pacer

_IDLE_TOKENS = 512  # on the CPU, a longer step is no more efficient


def _step_time(settings: Settings) -> StepTime | None:
    return parse_step_time(settings.max_step_time) if settings.enable_chunked_prefill else None


def policy_of(settings: Settings) -> Policy:
    return Policy(
        max_batch_size=settings.max_batch_size,
        max_num_tokens=settings.max_num_tokens,
        chunk_prompts=settings.enable_chunked_prefill,
        wait_for_prefixes=settings.scheduler_config.enable_prefix_aware_scheduling,
        reserve_outputs=settings.scheduler_config.capacity_scheduler_policy != "MAX_UTILIZATION",
        plans_in_flight=settings.pipeline_parallel_size,
        longest_chunk=settings.long_prefill_token_threshold or None,
        short_first=_step_time(settings) is not None,
    )


def pacer_of(settings: Settings, token_work: int, on_gpu: bool) -> Pacer | None:
    bound = _step_time(settings)
    return Pacer(bound, token_work, None if on_gpu else _IDLE_TOKENS) if bound else None
