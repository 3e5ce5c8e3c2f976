"""Collect the wheels for an offline GPU host in dist/wheels.

torch is excluded, so that the host's build stays installed. On the host:

    pip install --no-index --find-links dist/wheels pytest-recipebench
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).absolute().parents[1]
WHEEL_DIRECTORY = ROOT / "dist/wheels"
GLIBC_MINOR_VERSIONS = range(17, 36)
"""Up to Ubuntu 22.04's glibc. Each is listed, because pip matches manylinux tags exactly."""


def read_package_names(path: Path) -> set[str]:
    """Return the names in the output of `pip list` or `pip freeze`."""
    names = re.findall(r"^[\w.-]+", path.read_text(encoding="utf-8-sig"), re.MULTILINE)
    return set(map(canonicalize_name, names))


def download_dependencies(python_version: str, architecture: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [line for line in project["dependencies"] if Requirement(line).name != "torch"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINOR_VERSIONS)]
    run_pip(
        "download",
        *(f"--platform={tag}_{architecture}" for tag in tags),
        f"--python-version={python_version}",
        "--only-binary=:all:",
        f"--constraint={ROOT / 'constraints.txt'}",
        f"--dest={WHEEL_DIRECTORY}",
        *requirements,
    )


def run_pip(*arguments: str) -> None:
    if exit_code := subprocess.call([sys.executable, "-m", "pip", "--quiet", *arguments]):
        sys.exit(exit_code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="3.12", help="the host's version (default: 3.12)")
    parser.add_argument("--architecture", default=platform.machine(), help="x86_64 or aarch64")
    parser.add_argument(
        "--installed",
        type=Path,
        metavar="FILE",
        help="the output of `pip list` on the host; those packages are excluded",
    )
    options = parser.parse_args()
    installed_names = read_package_names(options.installed) if options.installed else set()
    shutil.rmtree(WHEEL_DIRECTORY, ignore_errors=True)
    download_dependencies(options.python, options.architecture)
    for wheel in WHEEL_DIRECTORY.iterdir():
        if parse_wheel_filename(wheel.name)[0] in installed_names:
            wheel.unlink()
    run_pip(
        "wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={WHEEL_DIRECTORY}", str(ROOT)
    )
    sizes = [wheel.stat().st_size for wheel in WHEEL_DIRECTORY.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, in {WHEEL_DIRECTORY}")


if __name__ == "__main__":
    main()
