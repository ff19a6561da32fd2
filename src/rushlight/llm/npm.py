"""The JavaScript packages for tokens, templates and Markdown, which pages carry with their licences.

They are fetched once, with the user's own npm and its settings, and must match the digests pinned here.
"""

from __future__ import annotations

import base64
import hashlib
import io
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rushlight.core.disk import cache_folder, replacing
from rushlight.core.errors import Error

_PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    module: str
    integrity: str
    """As npm's lock files spell it."""

    @property
    def release(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def path(self) -> str:
        """In a bundle, without a suffix."""
        return self.name[1:] if self.name.startswith("@") else f"{self.name}/{self.name}"

    def matches(self, archive: bytes) -> bool:
        return self.integrity == f"sha512-{base64.b64encode(hashlib.sha512(archive).digest()).decode()}"


PACKAGES = (
    Package(
        "@huggingface/tokenizers",
        "0.2.0",
        "dist/tokenizers.min.mjs",
        "sha512-LidMHe1FpcSYH4vcSjXooda34pC0M8m1gmDOv7SQi6Iv+ib1zX7J3sHBCC9/3FPCkn2k1b55FneVqMRxrr99pg==",
    ),
    Package(
        "@huggingface/jinja",
        "0.5.13",
        "dist/index.js",
        "sha512-jM17MqFily1iyT/1LD3r5w8/CZiyapVB0+7vOw48PfVtzyKsXStmHE4jVTyDAD05Tqv3un1xrS9ILUU1ugQAYQ==",
    ),
    Package(
        "marked",
        "18.4.5",
        "lib/marked.esm.js",
        "sha512-iabnNqolmUQPpe52I8bWvcPRrqf7Ytl5pxF1Yq3X0A1/+qiCQG0Oj4Pj63WwLuryY0E/Uc6hr852m0VfmKfjlA==",
    ),
)


def library_files() -> dict[str, bytes]:
    """The files by their paths in a bundle. Modules end in `.js`, which every host serves as JavaScript."""
    files = {}
    for package in PACKAGES:
        with tarfile.open(fileobj=io.BytesIO(_archive(package))) as archive:
            for member, suffix in ((package.module, "js"), ("LICENSE", "LICENSE.txt")):
                stream = archive.extractfile(f"package/{member}")
                assert stream is not None
                files[f"{package.path}.{suffix}"] = stream.read()
    return files


def _archive(package: Package) -> bytes:
    kept = cache_folder() / "npm" / f"{package.path.replace('/', '-')}-{package.version}.tgz"
    with suppress(OSError):
        if package.matches(archive := kept.read_bytes()):
            return archive
    if not package.matches(archive := _fetch(package)):
        raise Error(f"npm gave other bytes than those of {package.release}; check its registry setting")
    with suppress(OSError, Error):  # Without a cache, the next bundle only fetches it again.
        kept.parent.mkdir(parents=True, exist_ok=True)
        with replacing(kept) as stream:
            stream.write(archive)
    return archive


def _fetch(package: Package) -> bytes:
    # The extra puts npm among the environment's scripts, which need not be on PATH.
    npm = shutil.which("npm") or shutil.which("npm", path=sysconfig.get_path("scripts"))
    if npm is None:
        raise Error(
            f"this bundle's page needs {package.release}, and there is no npm to fetch it; "
            "install Node.js, or install Rushlight with its [browser] extra"
        )
    command = [npm, "pack", "--ignore-scripts", "--fetch-retries=0", "--loglevel=error", package.release]
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_PATIENCE_SECONDS)
            reason = " ".join(done.stderr.decode(errors="replace").splitlines()[:3])
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = str(error)
        for archive in Path(folder).glob("*.tgz"):
            return archive.read_bytes()
    raise Error(f"npm could not fetch {package.release}, which this bundle's page needs: {reason}")
