"""What `Device.stats` reports."""

from dataclasses import dataclass


@dataclass
class Stats:
    """Counters of a device's use since it was opened."""

    live_bytes: int = 0
    buffers_created: int = 0
    pipelines_created: int = 0
    submissions: int = 0
