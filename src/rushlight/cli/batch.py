"""`rushlight batch`."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from rushlight.cli import options
from rushlight.cli.catalog import Models, SplitReasoning, names_of, open_catalog, require_server_libraries
from rushlight.core.errors import Error


def batch(
    command: typer.Context,
    model: Models,
    requests: Annotated[Path, typer.Argument(metavar="REQUESTS.jsonl", help="In OpenAI's batch format.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RESULTS.jsonl", help="If it exists, the job goes on.")
    ],
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Use every GPU of a Ray cluster: auto, or HOST:PORT."),
    ] = None,
    split_reasoning: SplitReasoning = False,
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
    """Answer a file of requests. A job that is stopped goes on when it is run again."""
    require_server_libraries()
    if ray is not None and not all(map(find_spec, ("ray", "pyarrow"))):
        raise Error("--ray needs Ray Data; install Rushlight with its [ray] extra")
    from rushlight.server.batch.cluster import answer_on_ray
    from rushlight.server.batch.lines import Line, Result
    from rushlight.server.batch.local import answer_lines
    from rushlight.server.batch.run import run_batch

    def answer(lines: Iterable[Line]) -> Generator[Result]:
        if ray is None:
            with open_catalog(command.params, adapter) as catalog:
                yield from answer_lines(lines, catalog)
        else:  # An actor has a working folder of its own.
            paths = {name: _absolute(command.params[name]) for name in ("model", "data", "tokenizer", "lora")}
            open_on_actor = partial(open_catalog, command.params | paths)
            yield from answer_on_ray(lines, ray, open_on_actor, adapter, library)

    tally = run_batch(requests, output, names_of(model), answer)
    earlier = f", {tally.earlier} from an earlier run" if tally.earlier else ""
    print(f"{output}: {tally.results} results{earlier}; {tally.errors} failed", file=sys.stderr)


def _absolute(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [_absolute(each) for each in given]
    return str(Path(given).absolute()) if given and Path(given).exists() else given
