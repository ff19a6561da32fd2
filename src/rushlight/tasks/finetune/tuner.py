"""An adapter on a device, and the steps that train it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError, UnsupportedError
from rushlight.frontends.objective import name_of
from rushlight.ir.optimizers import AdamW
from rushlight.llm.decoder import Checkpoint
from rushlight.runtime.gpu import Gpu
from rushlight.tasks.finetune.adapted import Adapted
from rushlight.tasks.finetune.records import Example
from rushlight.tasks.finetune.settings import Settings
from rushlight.tasks.train.training import Training

_MAX_GRAD_NORM = 1.0


class Tuner:
    """Memory is planned for passes of `tokens` tokens. A batch that has more takes several."""

    def __init__(self, gpu: Gpu, checkpoint: Checkpoint, settings: Settings, tokens: int) -> None:
        self._tokens, self._lanes = tokens, min(settings.batch_size, tokens)
        self._model = model = Adapted(checkpoint, settings, gpu.profile, tokens=tokens, lanes=self._lanes)
        try:
            # Fusing would stack the projections for evaluation alone, and so keep their weights twice.
            self.training = Training(
                gpu, model.objective, AdamW(weight_decay=0.0), {"evaluate": model.evaluation}, fuse=False
            )
        except (DeviceError, UnsupportedError) as error:
            if "memory" not in str(error) and "binding limit" not in str(error):
                raise
            remedy = "lower --max-tokens or --batch-size, or pass --gradient-checkpointing"
            raise type(error)(f"{str(error).rpartition(';')[0] or error}; {remedy}") from error

    def step(self, examples: Sequence[Example], lr: float) -> float:
        """One update, from the mean loss of all the labelled tokens, which it gives."""
        labelled = sum(example.labelled for example in examples)
        loss = sum(map(self.training.backward, self._passes(examples)))
        self.training.update(lr, labelled, _MAX_GRAD_NORM)
        return loss / labelled

    def loss(self, examples: Sequence[Example]) -> float:
        submit = self.training.executable.submit
        total = sum(float(submit("evaluate", inputs).result()[0]) for inputs in self._passes(examples))
        return total / sum(example.labelled for example in examples)

    def factors(self) -> dict[str, Array]:
        return self.training.read([name_of(factor) for factor in self._model.objective.parameters])

    def _passes(self, examples: Sequence[Example]) -> Iterator[list[Array]]:
        packed: list[Example] = []
        for example in examples:
            if len(packed) == self._lanes or sum(len(x.tokens) for x in (*packed, example)) > self._tokens:
                yield self._model.inputs(packed)
                packed = []
            packed.append(example)
        yield self._model.inputs(packed)
