"""Training: an optimiser on the device, and the public `Trainer`."""

from rushlight.tasks.train.trainer import Trainer
