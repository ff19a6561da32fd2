"""Checks a trainer's options."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from typing import Any

from rushlight.core.errors import InputError
from rushlight.ir.optimizers import AdamW, Sgd
from rushlight.tasks.train.methods import Optimizer

_OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "sgd": Sgd}


def read_optimizer(name: object, options: Mapping[str, Any]) -> Optimizer:
    if not isinstance(name, str) or name not in _OPTIMIZERS:
        raise InputError(f"optimizer must be {' or '.join(map(repr, _OPTIMIZERS))}, not {name!r}")
    defaults = {field.name: field.default for field in fields(_OPTIMIZERS[name])}
    checked: dict[str, Any] = {}
    for option, value in options.items():
        if option not in defaults:
            raise InputError(f"there is no option {option!r}; those of {name} are {', '.join(defaults)}")
        if option == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise InputError(f"betas must be a pair of numbers, not {value!r}")
            checked[option] = tuple(amount("each of betas", beta, below=1) for beta in value)
        elif isinstance(defaults[option], bool):
            if not isinstance(value, bool):
                raise InputError(f"{option} must be True or False, not {value!r}")
            checked[option] = value
        else:
            checked[option] = amount(option, value)
    optimizer = _OPTIMIZERS[name](**checked)
    if isinstance(optimizer, Sgd) and optimizer.nesterov and (optimizer.dampening or not optimizer.momentum):
        raise InputError("nesterov needs a momentum, and no dampening")
    return optimizer


def amount(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < min(below, 1e38):
        bound = "" if below == math.inf else f" to below {below}"
        raise InputError(f"{name} must be a finite number from 0 up{bound}, not {value!r}")
    return float(value)
