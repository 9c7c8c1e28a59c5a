"""Builds the wheels that check_accelerator.py needs on a host that has JAX but no network.

    python scripts/build_wheels.py .wheels [REQUIREMENT ...]

It builds Hydra and what Hydra needs. Name anything else that the host lacks, or has in a version that will
not do: those come without their own dependencies. Only
pure-Python wheels are kept, so the host may have another Python.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def hydra_requirement() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return next(line for line in project["dependencies"] if line.startswith("hydra-core"))


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    if subprocess.run(command, check=False).returncode:
        sys.exit("pip could not build the wheels: its reason is above")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("requirements", nargs="*", help="more packages that the host lacks")
    options = parser.parse_args()
    if any(options.folder.glob("*.whl")):  # two versions of one package would stop the install
        sys.exit(f"{options.folder} already holds wheels: remove them, or name another folder")
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch)
        # Built, not downloaded: the ANTLR runtime that Hydra pins is published only as source.
        pip("wheel", f"--wheel-dir={built}", hydra_requirement())
        if options.requirements:
            # It is the host's Python that they must suit, and the install there checks that.
            flags = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python"]
            pip("download", f"--dest={built}", *flags, *options.requirements)
        options.folder.mkdir(parents=True, exist_ok=True)
        for wheel in sorted(built.glob("*.whl")):
            if wheel.name.endswith("-none-any.whl"):
                shutil.copy(wheel, options.folder)
                print(f"{wheel.name}: {wheel.stat().st_size:,} bytes")
            else:
                print(f"{wheel.name}: left out, since it is compiled. The host needs its own.")


if __name__ == "__main__":
    main()
