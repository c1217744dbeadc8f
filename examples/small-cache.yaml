# A cache that holds about half of the built-in workload, so that requests pause and resume.
# The report counts the pauses, and its output digest is the same as with a large cache.
#
#   tierline bench --model HuggingFaceTB/SmolLM2-135M-Instruct throughput --config examples/small-cache.yaml
max_batch_size: 16
kv_cache_config:
  max_tokens: 1536
