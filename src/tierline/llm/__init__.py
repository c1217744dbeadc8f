"""The Python API."""

from tierline.llm.llm import LLM as LLM
