"""A small agent: the model looks through a folder with two tools until it can answer.

python examples/agent.py "Which licence does this project have?" [FOLDER] [MODEL]
"""

import sys
from pathlib import Path
from typing import Any

import rushlight

MOST_TURNS = 8
LONGEST_RESULT = 2000


def tool(name: str, description: str, /, **parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": meaning} for key, meaning in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("list_files", "List the names of the files."),
    tool("read_file", "Read the start of a file.", name="The file's name."),
]


def run_tool(name: str, arguments: dict[str, Any], folder: Path) -> str:
    """The arguments come from a model, so a name is looked up in the folder and never opened as given."""
    files = {path.name: path for path in sorted(folder.glob("[!.]*")) if path.is_file()}
    if name == "read_file" and (path := files.get(str(arguments.get("name")))):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(LONGEST_RESULT)
    listing = "\n".join(files)[:LONGEST_RESULT]
    return listing if name == "list_files" else f"There is no such file. The files are:\n{listing}"


def answer(llm: rushlight.LLM, question: str, folder: Path) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    for _ in range(MOST_TURNS):
        reply = llm.chat(messages, tools=TOOLS)
        if not reply.tool_calls:
            return reply.content
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.tool_calls
        ]
        messages.append({"role": "assistant", "content": reply.content, "tool_calls": calls})
        for call in reply.tool_calls:
            print(f"{call.name}({call.arguments})", file=sys.stderr)
            result = run_tool(call.name, call.arguments, folder)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return llm.chat(messages, tools=TOOLS, tool_choice="none").content


def main(question: str, folder: str = ".", model: str = "ibm-granite/granite-4.0-350m") -> None:
    with rushlight.LLM(model, context=8192) as llm:
        print(answer(llm, question, Path(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:4]) if len(sys.argv) > 1 else sys.exit(__doc__)
