"""Arguments and options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

LLM_NAMES = "A Hugging Face name, a folder, a .gguf, owner/repo:Q4_K_M or a .pte"

ProgramPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A .pte file, or a bundle's folder.")]
LlmName = Annotated[str, typer.Argument(metavar="MODEL", help=LLM_NAMES + ".")]
CheckpointName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]

Data = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A .ptd of external weights. Repeatable.")
]
Precision = Annotated[str, typer.Option(metavar="f32|f16", help="The precision of products' operands.")]
KvCache = Annotated[str, typer.Option(metavar="f16|f32", help="How keys and values are stored.")]

Adapter = Annotated[
    str | None, typer.Option(metavar="NAME", help="A number, or part of a name. By default, the best.")
]
Profile = Annotated[str, typer.Option(metavar="native|fast|baseline", help="The limits to compile for.")]
Library = Annotated[
    str | None, typer.Option(metavar="wgpu|dawn", help="By default Dawn, if it is installed and finds a GPU.")
]

Weights = Annotated[
    str | None,
    typer.Option(metavar="int4|int8|f16|f32", help="By default int8, and int4 from a billion parameters."),
]
FloatWeights = Annotated[str | None, typer.Option(metavar="f32|f16|int8|int4", help="By default f32.")]
MaxSeqLength = Annotated[
    int | None, typer.Option(metavar="N", help="The tokens at which an embedder cuts a text.")
]
ProgramWeights = Annotated[
    str | None,
    typer.Option(metavar="int4|int8|f16", help="How to store float weights. By default, as they are."),
]
Context = Annotated[int | None, typer.Option(metavar="N", min=1, help="The tokens that the KV cache holds.")]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="A branch, tag or commit on the Hub.")]
Lora = Annotated[
    str | None, typer.Option(metavar="NAME", help="A PEFT adapter's folder or Hugging Face name.")
]
Parallel = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=256, help="The most sequences in one step.")
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="NAME", help="A Hugging Face name or a folder. A .pte needs one.")
]

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
Think = Annotated[
    bool | None, typer.Option("--think/--no-think", help="Whether the model thinks first, if it can choose.")
]
MaxTokens = Annotated[
    int | None, typer.Option("--max-tokens", "-n", metavar="N", help="The most tokens in a reply.")
]
Temperature = Annotated[
    float | None, typer.Option(metavar="T", help="0 is greedy. Sampling's defaults are the model's own.")
]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Draw from the K likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(metavar="P", help="Draw from the likeliest that add up to P.")]
MinP = Annotated[float | None, typer.Option(metavar="P", help="Draw from those at least P times the best.")]
RepetitionPenalty = Annotated[float | None, typer.Option(metavar="R", help="Above 1 discourages repeats.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes the draws repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")]
