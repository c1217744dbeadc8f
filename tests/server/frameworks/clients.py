"""Each framework's default form of a tool round trip. This runs in an environment of its own."""

import json
import sys

QUESTION, TOO_LONG = "Weather?", "a" * 9000
asked = []


def weather(city: str) -> str:
    """Gives the weather in a city."""
    asked.append(city)
    return "Rain"


def agents_sdk():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", model="tiny", tools=[function_tool(weather)])
    return Runner.run_sync(agent, QUESTION).final_output


def pydantic_ai(provider):
    from pydantic_ai import Agent

    return Agent(f"{provider}:tiny", tools=[weather]).run_sync(QUESTION).output


def langchain(provider):
    from langchain.agents import create_agent
    from langchain_core.exceptions import ContextOverflowError

    agent = create_agent(f"{provider}:tiny", [weather])
    try:
        agent.invoke({"messages": [TOO_LONG]})
    except ContextOverflowError:
        return agent.invoke({"messages": [QUESTION]})["messages"][-1].text


def litellm(provider):
    from litellm import ContextWindowExceededError, completion

    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    model, messages = f"{provider}/tiny", [{"role": "user", "content": QUESTION}]
    messages.append(said := completion(model, messages, tools=tools).choices[0].message)
    for call in said.tool_calls:
        result = weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    try:
        completion(model, [{"role": "user", "content": TOO_LONG}])
    except ContextWindowExceededError:
        return completion(model, messages, tools=tools).choices[0].message.content


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps([asked, answer]))
