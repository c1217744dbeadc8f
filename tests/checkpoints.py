"""Tiny models for tests. No size is a multiple of the vector width, so every tail is taken."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 257
TINY = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 1024,
    "eos_token_id": END,
}
TOKEN_BYTES = 2 * 2 * 2 * 12 * 2  # keys and values, layers, KV heads, head size, float16
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_config(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**TINY, **changes}))
    return folder


def write_tokenizer(folder):
    """One token for each byte, and then <s> and </s>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def random_model(**changes):
    """A transformers model whose norms and biases are random too, so that each one matters."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**{**TINY, **changes})
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager"
    ).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.15)
    return model


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)
