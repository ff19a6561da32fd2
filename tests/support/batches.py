"""Files in OpenAI's batch format."""

import json

SMALL = "--weights", "f32", "--context", 128


def chat_line(topic, **changes):
    body = {"messages": [{"role": "user", "content": f"{topic}?"}], "max_tokens": 4} | changes
    return {"custom_id": f"r{topic}", "method": "POST", "url": "/v1/chat/completions", "body": body}


def write_lines(path, lines):
    texts = (x if isinstance(x, bytes) else json.dumps(x, ensure_ascii=False).encode() for x in lines)
    path.write_bytes(b"".join(text + b"\n" for text in texts))


def read_results(path):
    """It checks that none is there twice."""
    results = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    names = [result["custom_id"] or result["id"] for result in results]
    assert len(set(names)) == len(names)
    return results


def texts_of(results):
    answered = (result for result in results if not result["error"])
    return {x["custom_id"]: x["response"]["body"]["choices"][0]["message"]["content"] for x in answered}
