"""Runs llama.cpp's converter on many checkpoints in one process, which has its own gguf package.

The arguments are llama.cpp's folder, and a JSON list of jobs. A job is the converter's arguments.
Checkpoints without a tokenizer get no vocabulary.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import convert_hf_to_gguf as converter

find_class = converter.get_model_class
for job in json.loads(sys.argv[2]):
    has_tokenizer = Path(job[0], "tokenizer_config.json").exists()

    def get_model_class(*arguments, has_tokenizer=has_tokenizer, **options):
        found = find_class(*arguments, **options)
        if has_tokenizer:
            return found
        for kind in found, getattr(found, "Ministral3Model", found):
            kind.set_vocab = lambda self: None
            kind.no_mtp = True
        return found

    converter.get_model_class, sys.argv = get_model_class, ["convert", *job]
    converter.main()
