"""`rushlight serve`."""

from __future__ import annotations

import ipaddress
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from rushlight.cli import options
from rushlight.cli.language import open_llm
from rushlight.core.errors import Error, InputError


def serve(
    command: typer.Context,
    model: options.LlmName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="RUSHLIGHT_API_KEY", help="A key that clients must send."),
    ] = None,
    max_queue: Annotated[int, typer.Option(metavar="N", min=0, help="The most requests that may wait.")] = 64,
    max_body: Annotated[int, typer.Option(metavar="BYTES", min=1, help="The largest request.")] = 2 << 20,
    data: options.Data = None,
    tokenizer: options.Tokenizer = None,
    parallel: options.Parallel = None,
    revision: options.Revision = None,
    lora: options.Lora = None,
    weights: options.Weights = None,
    context: options.Context = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Serve a language model through OpenAI's HTTP API."""
    if not all(map(find_spec, ("pydantic", "starlette", "uvicorn"))):
        raise Error("the server's libraries are not installed; install Rushlight with its [serve] extra")
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise InputError("--api-key must be ASCII, with no spaces, and not empty")
    from rushlight.server.admission import Admission
    from rushlight.server.app import application
    from rushlight.server.listening import http_server, reserve, url_of

    # Clients have no need to know where the model lies on this machine.
    name = Path(model).resolve().name if Path(model).exists() else model
    with reserve(host, port) as listener, open_llm(command.params) as llm:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            print("rushlight: anyone who can reach this machine can use it; set --api-key", file=sys.stderr)
        listener.listen()
        print(f"Serving {name} at {url_of(listener)}", flush=True)
        capacity = llm._engine.layout.lanes + max_queue
        http_server(application(llm, name, Admission(api_key, max_body), capacity)).run([listener])
