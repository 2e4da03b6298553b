"""Third-party programs that tests run, downloaded once into the user's cache directory."""

import asyncio
import fcntl
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pooch
import rattler


def install_conda_program(package, version_spec, program_name):
    """Return the path of `program_name` in the conda-forge `package`, installing that if necessary."""
    prefix = pooch.os_cache("nextpick") / package

    async def install_package():
        virtual_packages = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [package + version_spec], virtual_packages=virtual_packages)
        await rattler.install(records, prefix, show_progress=False)

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # tests run in two processes
        if not (prefix / "bin" / program_name).exists():
            with ThreadPoolExecutor() as executor:  # Playwright may be running an event loop in this thread
                executor.submit(asyncio.run, install_package()).result()
    return prefix / "bin" / program_name


def install_debian_program(package_pattern, program_name):
    """Return `program_name` from PATH, or else extract it from the Debian packages that match `package_pattern`."""
    cached_path = pooch.os_cache("nextpick") / "debian" / program_name
    if path := shutil.which(program_name) or shutil.which(cached_path):
        return path
    assert shutil.which("apt-get"), f"Put {program_name} on PATH: without apt-get, the tests cannot download it."
    with tempfile.TemporaryDirectory() as directory:
        apt_options = f"-oDir::State::Lists={directory}", f"-oDir::Cache={directory}", "-oAPT::Sandbox::User=root"
        for arguments in ["update"], ["download", package_pattern]:
            subprocess.run(["apt-get", "-qq", *apt_options, *arguments], cwd=directory, check=True)
        for package in Path(directory).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, directory], check=True)
        cached_path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.move(Path(directory, "usr/bin", program_name), cached_path)
