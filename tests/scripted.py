"""A real checkpoint that thinks, calls a tool and answers, with no help from its requests.

Its layers add nothing, so each token follows from the one before it. The last token of the prompt
picks a script, and each of a script's pieces is one token. After any other token, all are equally
likely.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.checkpoints import END, TINY, write_config, write_tokenizer

THOUGHT = 'I could <tool_call>{"name": "wipe", "arguments": {}}</tool_call>, but no.'
SHORT_THOUGHT, ANSWER = "Hm, a short one.", "It rains in Oslo."
# A grammar would force the usual tokens for the inside of a call, so one token holds all of it.
_CALL = (
    "Let me",
    ' look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
)
_ANSWER = "It rains", " in Oslo."
_SCRIPTS = [
    ("<|think-call|>", "<think>\nI co", f"{THOUGHT[4:]}\n</th", "ink>\n\n", *_CALL),
    ("<|think|>", "<think>\nHm,", " a short", " one.", "\n</think>\n\n", *_ANSWER),
    ("<|call|></think>", *_CALL),
    ("<|answer|></think>", *_ANSWER),
    (">", *_ANSWER),  # the end of a closing tag that was forced
]
_TEMPLATE = """{% if tools %}tools: {{ tools | tojson }}
{% endif %}{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}
({{ m.reasoning_content }}) {% endif %}{{ m.content }}{% for c in m.tool_calls %}
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %};
{% endfor %}{% set calls = tools and messages[-1].role != 'tool' %}
{% if not add_generation_prompt %}{% elif enable_thinking is false %}
<|{{ 'call' if calls else 'answer' }}|></think>{% else %}
<|think{{ '-call' if calls else '' }}|>{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "wipe"}},
]


def write_scripted(folder):
    tokenizer = Tokenizer.from_file(str(write_tokenizer(folder) / "tokenizer.json"))
    tokenizer.add_tokens([piece for script in _SCRIPTS for piece in script if len(piece) > 1])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "</s>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    size, width = tokenizer.get_vocab_size(), TINY["hidden_size"]
    write_config(folder, vocab_size=size, num_hidden_layers=1, max_position_embeddings=8192)
    following = {}
    for script in _SCRIPTS:
        tokens = list(map(tokenizer.token_to_id, script))
        following |= zip(tokens, [*tokens[1:], END], strict=True)
    embedding, head = np.zeros((2, size, width), np.float32)
    for axis, (token, successor) in enumerate(following.items()):
        embedding[token, axis], head[successor, axis] = 1, 8
    shapes = {"self_attn.q": (72, width), "self_attn.o": (width, 72), "mlp.down": (width, 50)}
    shapes |= {f"self_attn.{part}": (24, width) for part in "kv"}
    shapes |= {f"mlp.{part}": (50, width) for part in ("gate", "up")}
    tensors = {
        f"model.layers.0.{n}_proj.weight": np.zeros(s, np.float32) for n, s in shapes.items()
    }
    for norm in "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm":
        tensors[f"model.{norm}.weight"] = np.ones(width, np.float32)
    tensors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    save_file(tensors, folder / "model.safetensors")
    return folder
