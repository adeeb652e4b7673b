"""Replies with tool calls, in every API's shape. A call is (name, arguments as text)."""

import json


def pieces(text, size=7):
    return [text[start : start + size] for start in range(0, len(text), size)]


def chat_chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"object": "chat.completion.chunk", "choices": [choice]}


def chat_message(message, finish):
    message = {"role": "assistant", "content": None, **message}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return [{"object": "chat.completion", "choices": [choice]}]


def chat(calls, cut=False, kind="function", key="arguments"):
    listed = [
        {"id": f"c{index}", "type": kind, kind: {"name": name, key: text}}
        for index, (name, text) in enumerate(calls)
    ]
    return chat_message({"tool_calls": listed}, "length" if cut else "tool_calls")


def chat_stream(calls, cut=False, kind="function", key="arguments"):
    deltas = []
    for index, (name, text) in enumerate(calls):
        deltas.append({"index": index, "id": f"c{index}", "type": kind, kind: {"name": name}})
        deltas += [{"index": index, kind: {key: piece}} for piece in pieces(text)]
    chunks = [chat_chunk({"tool_calls": [delta]}) for delta in deltas]
    return [*chunks, chat_chunk({}, "length" if cut else "tool_calls")]


def custom(calls, cut=False):
    return chat(calls, cut, "custom", "input")


def custom_stream(calls, cut=False):
    return chat_stream(calls, cut, "custom", "input")


def legacy(calls, cut=False):
    [(name, text)] = calls
    call = {"name": name, "arguments": text}
    return chat_message({"function_call": call}, "length" if cut else "function_call")


def legacy_stream(calls, cut=False):
    [(name, text)] = calls
    deltas = [{"name": name, "arguments": ""}, *({"arguments": piece} for piece in pieces(text))]
    chunks = [chat_chunk({"function_call": delta}) for delta in deltas]
    return [*chunks, chat_chunk({}, "length" if cut else "function_call")]


def ollama(calls, done=True):
    listed = [{"function": {"name": name, "arguments": json.loads(text)}} for name, text in calls]
    message = {"role": "assistant", "content": "", "tool_calls": listed}
    return [{"message": message, "done": done, "done_reason": "stop" if done else None}]


def ollama_stream(calls):
    return [*(ollama([call], done=False)[0] for call in calls), *ollama([])]


def anthropic(calls):
    blocks = [
        {"type": "tool_use", "id": f"c{index}", "name": name, "input": json.loads(text)}
        for index, (name, text) in enumerate(calls)
    ]
    return [{"type": "message", "role": "assistant", "content": blocks, "stop_reason": "tool_use"}]


def anthropic_stream(calls, cut=False):
    events = [{"type": "message_start", "message": {"model": "m"}}]
    for index, (name, text) in enumerate(calls):
        block = {"type": "tool_use", "id": f"c{index}", "name": name, "input": {}}
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        for piece in pieces(text):
            delta = {"type": "input_json_delta", "partial_json": piece}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    end = {"type": "message_delta", "delta": {"stop_reason": "max_tokens" if cut else "tool_use"}}
    return [*events, end, {"type": "message_stop"}]


def responses(calls, cut=False):
    output = [
        {"type": "function_call", "call_id": f"c{index}", "name": name, "arguments": text}
        for index, (name, text) in enumerate(calls)
    ]
    return [
        {"object": "response", "status": "incomplete" if cut else "completed", "output": output}
    ]


def responses_stream(calls, cut=False):
    [whole] = responses(calls, cut)
    events = [{"type": "response.created", "response": {"model": "m"}}]
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index}
        events.append({"type": "response.output_item.added", "item": item | {"arguments": ""}} | at)
        for piece in pieces(item["arguments"]):
            events.append({"type": "response.function_call_arguments.delta", "delta": piece} | at)
        events.append({"type": "response.output_item.done", "item": item} | at)
    return [*events, {"type": f"response.{whole['status']}", "response": whole}]


ONE_CALL_ONLY = (legacy, legacy_stream)
OBJECTS_ONLY = (ollama, ollama_stream, anthropic)  # which cannot hold arguments that were cut off
SHAPES = (
    *(chat, chat_stream, custom, custom_stream, anthropic_stream, responses, responses_stream),
    *ONE_CALL_ONLY,
    *OBJECTS_ONLY,
)
