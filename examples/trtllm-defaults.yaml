# The cache and scheduler as trtllm-bench sets them, for comparing like with like.
kv_cache_config:
  enable_block_reuse: false
scheduler_config:
  capacity_scheduler_policy: GUARANTEED_NO_EVICT
