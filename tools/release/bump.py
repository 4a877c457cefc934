"""Sets one package's version, if its dependants accept it, and builds it. Publishes nothing."""

import argparse
from pathlib import Path

from packaging.version import Version

from release.packages import ROOT, build, ranges_without, read_packages, uv


def main(arguments: list[str] | None = None, root: Path = ROOT) -> None:
    packages = read_packages(root)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=packages)
    parser.add_argument("version", type=Version)
    parser.add_argument("--check", action="store_true", help="change nothing: the package must have this version")
    parser.add_argument("--out", type=Path, default=root / "dist")
    options = parser.parse_args(arguments)

    name = options.package
    version = options.version
    current = packages[name].version
    if options.check and version != current:
        raise SystemExit(f"{name} is at {current}, not {version}.")
    if not options.check and version <= current:
        raise SystemExit(f"{name} is already at {current}. Choose a later version.")
    refusing = ranges_without(name, version, packages)
    if refusing:
        raise SystemExit(f"{'; '.join(refusing)}. Widen each range to take {version}, and release those too.")
    if not options.check:
        uv("version", "--package", name, "--frozen", version, cwd=root)
    build(name, options.out, root)
    print(f"Built {name} {version} in {options.out}. The tag that publishes it is {name}-v{version}.")


if __name__ == "__main__":
    main()
