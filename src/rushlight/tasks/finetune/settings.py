"""What a fine-tuning job is asked to do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The command checks their ranges, and its help says what they mean."""

    rank: int = 16
    lora_alpha: float = 32.0
    targets: tuple[str, ...] = ()
    lr: float = 2e-4
    epochs: int = 3
    batch_size: int = 8
    held_out: float = 0.1
    seed: int = 0
    max_tokens: int = 2048
    gradient_checkpointing: bool = False
