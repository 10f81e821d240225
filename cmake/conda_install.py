"""Installs conda packages, for machines that have no micromamba.

Usage: conda_install.py CHANNEL PACKAGE=VERSION[,...] PREFIX CACHE [--dependencies]
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def newest_build(gateway: rattler.Gateway, channel: str, pin: str) -> rattler.RepoDataRecord:
    found = await gateway.query([channel], [rattler.Subdir.current(), "noarch"], [pin], recursive=False)
    builds = [record for subdir in found for record in subdir]
    if not builds:
        sys.exit(f"{channel} has no {pin} for {rattler.Subdir.current()}")
    return max(builds, key=lambda record: (record.version, record.build_number))


async def install(channel: str, pins: list[str], prefix: Path, cache: Path, dependencies: bool) -> None:
    gateway = rattler.Gateway(cache_dir=cache / "repodata")
    if dependencies:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], pins, gateway=gateway, virtual_packages=machine)
    else:
        records = [await newest_build(gateway, channel, pin) for pin in pins]
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    channel, pins, prefix, cache, *flags = sys.argv[1:]
    asyncio.run(install(channel, pins.split(","), Path(prefix), Path(cache), "--dependencies" in flags))
    os._exit(0)  # py-rattler's threads sometimes crash during an orderly exit.
