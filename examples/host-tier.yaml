# The same first tier as first-tier.yaml, with a host tier below. Each prefix is computed once.
#
#   MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
#   tierline bench --model $MODEL prepare-dataset --output shared.jsonl shared-prefix \
#       --num-requests 16 --num-prefixes 4 --prefix-len 1024 --suffix-len 16 --output-len 8
#   tierline bench --model $MODEL throughput --dataset shared.jsonl --concurrency 1 \
#       --config examples/host-tier.yaml
kv_cache_config:
  cpu_kvcache_space_bytes: 47MiB
  host_cache_size: 512MiB
