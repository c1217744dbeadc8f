# A first tier that holds two prefixes of 1,024 tokens, and nothing below it. Four prefixes in
# rotation evict one another, so every request computes its own.
#
#   MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
#   tierline bench --model $MODEL prepare-dataset --output shared.jsonl shared-prefix \
#       --num-requests 16 --num-prefixes 4 --prefix-len 1024 --suffix-len 16 --output-len 8
#   tierline bench --model $MODEL throughput --dataset shared.jsonl --concurrency 1 \
#       --config examples/first-tier.yaml
kv_cache_config:
  cpu_kvcache_space_bytes: 47MiB
