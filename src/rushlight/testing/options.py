"""The command-line options that choose a device."""

from __future__ import annotations

import argparse

from rushlight.api.device import Device


def device_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--adapter", help="part of an adapter's name")
    parser.add_argument("--library", choices=["wgpu", "dawn"])
    parser.add_argument("--profile", default="native", choices=["native", "fast", "baseline"])
    parser.add_argument(
        "--gpu-kernels", action="store_true", help="a GPU's kernels, on a software adapter too"
    )
    return parser


def open_device(options: argparse.Namespace) -> Device:
    return Device(options.adapter, profile=options.profile, library=options.library)
