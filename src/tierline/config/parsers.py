"""The names of the formats in which models write tool calls and reasoning."""

from typing import Literal

# The names are vLLM's, and a few of TensorRT-LLM's.
ToolCallParser = Literal[
    "auto", "hf", "deepseek_v3", "deepseek_v31", "gemma4", "glm45", "glm47", "granite", "granite4",
    "hermes", "lfm2", "llama3_json", "llama4_json", "llama4_pythonic", "mistral", "nemotron_json",
    "olmo3", "openai", "phi4_mini_json", "pythonic", "qwen3", "qwen3_coder", "qwen3_xml",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "hf", "none", "deepseek_r1", "deepseek-r1", "deepseek_v3", "gemma4", "glm45", "glm47",
    "granite", "mistral", "nano-v3", "nemotron_v3", "olmo3", "openai_gptoss", "qwen3",
]  # fmt: skip
