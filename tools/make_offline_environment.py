"""Makes a virtual environment that has only the packages of the offline GPU machine.

They are linked from the current environment, so nothing is downloaded. CI rehearses bench/gpu.sh in
it, which finds any import that would fail on that machine.
"""

import importlib.metadata
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

PACKAGES = (
    "cattrs charset-normalizer cmake hypothesis lazy-loader matplotlib ninja pybind11 pytest "
    "pytest-benchmark pytest-xdist pyyaml rich safetensors scipy setuptools timm torch torchvision "
    "triton"
)


def with_requirements(names: list[str]) -> list[importlib.metadata.Distribution]:
    found: dict[tuple[str, frozenset[str]], importlib.metadata.Distribution] = {}
    wanted = list(map(Requirement, names))
    while wanted:
        requirement = wanted.pop()
        if (key := (requirement.name.lower(), frozenset(requirement.extras))) not in found:
            found[key] = importlib.metadata.distribution(requirement.name)
            for needed in map(Requirement, found[key].requires or []):
                extras = ({"extra": extra} for extra in ("", *requirement.extras))
                if needed.marker is None or any(map(needed.marker.evaluate, extras)):
                    wanted.append(needed)
    return list(found.values())


def main(folder: Path) -> None:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for distribution in with_requirements(PACKAGES.split()):
        for top in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(str(distribution.locate_file(top)))
    for program in ("cmake", "ninja"):
        (folder / "bin" / program).symlink_to(Path(sysconfig.get_path("scripts"), program))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
