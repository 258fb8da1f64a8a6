"""Parsing the command line, and turning failures into one line and an exit status."""

import argparse
import signal
from collections.abc import Sequence
from typing import NoReturn

from xentjax._cli import check, selftest, unet
from xentjax._cli.messages import complain, how_to_install_extra, installed_version

_EXTRA_MODULES = {
    "PIL",
    "filelock",
    "flax",
    "h5py",
    "imagecodecs",
    "matplotlib",
    "msgpack",
    "orbax",
    "safetensors",
    "tensorstore",
    "tifffile",
    "tqdm",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}. See {self.prog} --help.")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRA_MODULES:
            raise
        complain(f"{module} is missing. It comes with the examples extra: {how_to_install_extra()}")
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except KeyboardInterrupt:
        complain("Interrupted.")
        return 128 + signal.SIGINT
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="xentjax", description="Half-precision training in JAX, without NaN.")
    parser.add_argument(
        "--version", action="version", version=f"xentjax {installed_version() or '(checkout)'}"
    )
    commands = parser.add_subparsers(required=True)
    for name, module in (("unet", unet), ("check", check), ("selftest", selftest)):
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.DESCRIPTION, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
