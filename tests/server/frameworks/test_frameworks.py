import json
import subprocess
from pathlib import Path

import pytest

from tests.scripted import ANSWER
from tests.server.running import Server

pytestmark = pytest.mark.large
PYTHON = Path(__file__).parents[3] / "build/frameworks/bin/python"
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OTEL_SDK_DISABLED": "true",
}
CLIENTS = [
    f"{framework} {provider}"
    for framework in ("pydantic_ai", "langchain", "litellm")
    for provider in ("openai", "anthropic")
]


@pytest.mark.parametrize("client", ["agents_sdk", *CLIENTS])
def test_a_tool_round_trip(agent, client):
    assert PYTHON.exists(), "run `make test-large`, which installs the frameworks"
    variables = {"OPENAI_BASE_URL": f"{agent.url}/v1", "ANTHROPIC_BASE_URL": agent.url, **OFFLINE}
    variables |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), agent.key)
    command = PYTHON, Path(__file__).with_name("clients.py"), *client.split()
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [["Oslo"], ANSWER]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_a_real_model_holds_a_tool_conversation(start, model):
    flags = "--port=0", "--served-model-name=tiny", "--max-model-len=4096", "--quantization=int8"
    server = Server(start("tierline", "serve", model, *flags).wait_for("Serving ", 3000))
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Gives a city's weather", "parameters": city}
    fields = {"tools": [{"type": "function", "function": function}], "temperature": 0}
    fields |= {"tool_choice": "auto", "max_tokens": 2000}
    # When it thinks first, SmolLM3 often repeats its call instead of answering.
    fields["chat_template_kwargs"] = {"enable_thinking": False}
    asked = {"role": "user", "content": "What is the weather in Oslo right now?"}
    said = server.chat(messages=[asked], **fields).choices[0].message
    [call] = said.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": "It is -17 degrees in Oslo, with snow.",
    }
    [answer] = server.chat(messages=[asked, said.to_dict(), result], **fields).choices
    assert answer.finish_reason == "stop" and "17" in answer.message.content
