"""`rushlight tune`."""

from __future__ import annotations

import platform

import rushlight
from rushlight.cli.options import Adapter, Library


def tune(adapter: Adapter = None, library: Library = None) -> None:
    """Check the fast kernels on this GPU, time other settings for them, and keep the best.

    It takes a few minutes. Its output suits a bug report.
    """
    from rushlight.api.device import gpu_of
    from rushlight.api.tuning import keep, with_settings
    from rushlight.api.tuning.search import check_routes, search
    from rushlight.core.errors import DeviceError

    with rushlight.Device(adapter, library=library) as device:
        gpu = gpu_of(device)
        gpu.settle()
        profile = gpu.adapter.profile("native", {})
        print(f"Rushlight {rushlight.__version__}, Python {platform.python_version()}, {platform.platform()}")
        print(gpu.adapter.description, profile, sep="\n")

        wrong: dict[str, int] = {}
        for check in check_routes(gpu, profile, every=True):
            print(f"{check.routes:24} {check.fault or f'right to {check.error:.1e}'}", flush=True)
            if check.fault and not check.off:
                raise DeviceError(
                    f"{check.routes} are wrong here; update the driver, or try another --library"
                )
            wrong |= check.off if check.fault else {}
        if profile.software:
            print("A software adapter has no settings to tune.")
            return

        fastest: dict[str, int] = {}
        for trial in search(gpu, with_settings(profile, wrong)):
            outcome = f"{trial.speed:.2f} times as fast" if trial.speed else "wrong results"
            setting = f"{trial.setting}={trial.value}"
            print(f"{trial.workload:18} {setting:32} {outcome}{', kept' * trial.is_kept}", flush=True)
            fastest |= {trial.setting: trial.value} if trial.is_kept else {}
        print(f"Kept {len(fastest) + len(wrong)} settings in {keep(gpu.adapter, wrong, fastest)}")
