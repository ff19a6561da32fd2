"""A whole fine-tuning job: from a model's name and a file of records to an adapter's folder."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from rushlight.checkpoints.lora import write_lora
from rushlight.checkpoints.repository import open_repository
from rushlight.checkpoints.safetensors_tensors import SafetensorsTensors
from rushlight.core.errors import InputError, UnsupportedError
from rushlight.core.progress import progress
from rushlight.llm.source import is_pte, read_source
from rushlight.models.multimodal import is_multimodal
from rushlight.runtime.gpu import Gpu
from rushlight.tasks.finetune.records import Example, Reader, Record
from rushlight.tasks.finetune.settings import Settings
from rushlight.tasks.finetune.tuner import Tuner
from rushlight.tasks.train.checkpoint import Progress, read_checkpoint

# Without the usual suffix, so that no tool takes it for the adapter's weights.
CHECKPOINT = "training.checkpoint"
_SECONDS_BETWEEN_CHECKPOINTS = 300


class Job:
    """Making one reads and checks everything. If the folder has the same job's checkpoint, it goes on."""

    def __init__(
        self,
        model: str,
        data: Path,
        folder: Path,
        settings: Settings,
        revision: str | None,
        weights: str | None,
    ) -> None:
        if not data.exists() or data.is_dir():
            raise InputError(f"{data} is not a file; give a JSONL file with a record on each line")
        if folder.is_file() or (folder / "config.json").exists():
            raise InputError(f"{folder} is a file or holds a model; give the adapter a folder of its own")
        source = None if is_pte(model) else read_source(model, revision=revision, weights=weights)
        if source is None or source.checkpoint is None or source.checkpoint.lora or source.tokenizer is None:
            raise UnsupportedError(
                f"{model} cannot be fine-tuned; give a checkpoint or a GGUF file of one of Rushlight's own "
                "families, with a tokenizer and without an adapter"
            )
        self._settings, self._folder, self._checkpoint = settings, folder, source.checkpoint
        self._base, self._revision = str(Path(model).resolve()) if Path(model).exists() else model, revision
        family, end_id = source.checkpoint.family, source.tokenizer.end_id
        stop_ids = source.defaults.stop_ids | ({end_id} if end_id is not None else set())
        longest = min(settings.max_tokens, family.max_position_embeddings)
        records = Reader(source.tokenizer, stop_ids, family.vocab_size, longest).read(data)
        order = np.random.default_rng(settings.seed).permutation(len(records))
        spared = min(round(len(records) * settings.held_out), len(records) - 1)
        self._held_out = _examples(records[number] for number in order[:spared])
        self._records = [records[number] for number in order[spared:]]
        self._steps_an_epoch = -(-len(self._records) // settings.batch_size)
        lengths = sorted(sum(len(example.tokens) for example in record) for record in records)
        self._tokens = min(settings.max_tokens, sum(lengths[-settings.batch_size :]))

        # How a step is cut up to fit in memory does not change it.
        same = replace(settings, max_tokens=0, gradient_checkpointing=False)
        digest = hashlib.sha256(ascii((self._base, revision, weights, same)).encode())
        for example in _examples(records):
            digest.update(example.tokens.tobytes() + example.labels.tobytes())
        self._notes = {"job": digest.hexdigest()}
        self.path = folder / CHECKPOINT
        self._saved = read_checkpoint(self.path) if self.path.exists() else None
        if self._saved and self._saved[2] != self._notes:
            raise InputError(
                f"{self.path} is from a job with another model, other records or other options; "
                "repeat that command to finish it, or delete the file"
            )

    def run(self, gpu: Gpu, report: Callable[[str], object]) -> None:
        tuner = Tuner(gpu, self._checkpoint, self._settings, self._tokens)
        total = self._settings.epochs * self._steps_an_epoch
        if self._saved:
            tuner.training.restore(self.path, *self._saved[:2])
            report(f"resuming after step {self._saved[0].steps} of {total}")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._save(tuner)
        try:
            if not tuner.training.progress.steps:
                report(f"{len(self._records)} records in {total} steps{self._evaluated(tuner)}")
            while (done := tuner.training.progress.steps) < total:
                epoch = done // self._steps_an_epoch
                loss = self._finish_epoch(tuner, epoch)
                report(f"epoch {epoch + 1}: training loss {loss:.4f}{self._evaluated(tuner)}")
        except KeyboardInterrupt:
            self._save(tuner)
            raise
        self._write_adapter(tuner)
        self.path.unlink()

    def _finish_epoch(self, tuner: Tuner, epoch: int) -> float:
        """It gives the mean loss of its steps. The learning rate falls in a straight line to zero."""
        settings, count, losses = self._settings, self._steps_an_epoch, []
        order = np.random.default_rng([settings.seed, epoch + 1]).permutation(len(self._records))
        first = tuner.training.progress.steps % count
        with progress(f"epoch {epoch + 1} of {settings.epochs}", count - first) as advance:
            for step in range(first, count):
                batch = order[step * settings.batch_size :][: settings.batch_size]
                lr = settings.lr * (1 - (epoch + step / count) / settings.epochs)
                losses.append(tuner.step(_examples(self._records[number] for number in batch), lr))
                advance(1)
                if time.monotonic() > self._checkpoint_due:
                    self._save(tuner)
        return float(np.mean(losses))

    def _evaluated(self, tuner: Tuner) -> str:
        return f", held-out loss {tuner.loss(self._held_out):.4f}" if self._held_out else ""

    def _save(self, tuner: Tuner) -> None:
        """A step that was cut short will be taken again from its start."""
        tuner.training.progress = Progress(tuner.training.progress.steps)
        tuner.training.save(self.path, self._notes)
        self._checkpoint_due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def _write_adapter(self, tuner: Tuner) -> None:
        factors = tuner.factors()
        if isinstance(self._checkpoint.tensors, SafetensorsTensors) and is_multimodal(
            open_repository(self._base, self._revision).json("config.json") or {}
        ):
            factors = {name.replace("model.", "model.language_model.", 1): x for name, x in factors.items()}
        write_lora(self._folder, factors, self._settings.lora_alpha, self._base, self._revision)


def _examples(records: Iterable[Record]) -> list[Example]:
    return [example for record in records for example in record]
