"""Bundles: plans and their weights as a folder of static files."""

from rushlight.plan.bundle.reader import Bundle
from rushlight.plan.bundle.writer import write_bundle
