"""The entry point of the `gompute` command, which parses its arguments and reports its failures."""

import codecs
import io
import os
import sys
import warnings
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from gompute_py.build.exports import format_error
from gompute_py.cli import bundles, caching, contents, machine, selftest
from gompute_py.core.errors import GomputeError
from gompute_py.core.targets import NATIVE, Backend, backend_info, example_gpu_archs, gpu_backends
from gompute_py.core.version import VERSION
from gompute_py.debug.inspection import STAGES


class _CommandParser(ArgumentParser):
    """A parser that adds its arguments when its command is chosen, so that `--version` imports no backend."""

    add_arguments: Callable[[ArgumentParser], None] | None = None

    def parse_known_args(self, *args: Any, **keywords: Any) -> Any:
        if self.add_arguments is not None:
            self.add_arguments(self)
        return super().parse_known_args(*args, **keywords)


def _add_command(
    commands: Any,
    name: str,
    run: Callable[[Namespace], int] | None,
    add_arguments: Callable[[ArgumentParser], None] | None,
    summary: str,
) -> None:
    parser: _CommandParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_arguments = add_arguments
    parser.set_defaults(run=run)


def _add_build_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("modules", nargs="*", metavar="MODULE", help="the default is [tool.gompute] modules")
    _add_target_arguments(parser)
    text = "compile in at most N processes; the default is one for each core"
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help=text)


def _add_show_arguments(parser: ArgumentParser) -> None:
    text = "a module's name, a .gompute file or a .whl file; the default is [tool.gompute] modules"
    parser.add_argument("sources", nargs="*", metavar="MODULE|BUNDLE|WHEEL", help=text)


def _add_verify_arguments(parser: ArgumentParser) -> None:
    text = "the default is [tool.gompute] modules; with a .whl file, the modules are taken from it"
    parser.add_argument("modules", nargs="*", metavar="MODULE|WHEEL", help=text)
    _add_target_arguments(parser)


def _add_target_arguments(parser: ArgumentParser) -> None:
    for backend in Backend:
        example = ",".join(backend_info(backend).example_archs)
        text = f"such as {example}, or off, or auto for this machine's (the default)"
        parser.add_argument(f"--{backend}", action="append", metavar="ARCHS", help=text)
    parser.add_argument("--jit", action=BooleanOptionalAction, help="let a GPU compile what the bundle lacks")


def _add_info_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def _add_inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="MODULE:KERNEL")
    text = (
        f"show the code for this target, such as {' or '.join(example_gpu_archs())}; the default is {NATIVE}"
    )
    parser.add_argument("--target", help=text)
    text = "for a generic kernel: one for all its inputs, or one each, as f32,i64"
    parser.add_argument("--dtype", help=text)
    stage = parser.add_mutually_exclusive_group()
    text = "show the code at this stage of the compiler; with --target, the default is assembly"
    stage.add_argument("--stage", choices=STAGES, help=text)
    for name in ("assembly", "llvm"):
        text = f"short for --stage {name}"
        stage.add_argument(f"--{name}", dest="stage", action="store_const", const=name, help=text)


def _add_selftest_arguments(parser: ArgumentParser) -> None:
    choices = "gpu", *map(str, gpu_backends())
    parser.add_argument("--require", choices=choices, help="fail if nothing ran on one")


def _add_cache_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _add_command(actions, "list", caching.show, None, "list the entries, from the last used")
    _add_command(actions, "clear", caching.clear, None, "delete the entries")


def _make_parser() -> ArgumentParser:
    parser = _CommandParser(prog="gompute", description="Build, check and inspect gompute-py kernels.")
    parser.add_argument("--version", action="version", version=f"gompute {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_command(commands, "build", bundles.build, _add_build_arguments, "write a bundle beside each module")
    summary = "fail if a bundle is missing, stale, corrupt or incomplete"
    _add_command(commands, "verify", bundles.verify, _add_verify_arguments, summary)
    summary = "list a bundle's kernels, signatures, targets and sizes"
    _add_command(commands, "show", contents.show, _add_show_arguments, summary)
    summary = "show the devices and drivers, and why each is or is not usable"
    _add_command(commands, "info", machine.show_info, _add_info_arguments, summary)
    summary = "show a kernel's types and, on request, its IR or assembly"
    _add_command(commands, "inspect", bundles.inspect, _add_inspect_arguments, summary)
    summary = "compare the CPU with stored results, and each GPU with the CPU, bit for bit"
    _add_command(commands, "selftest", selftest.run, _add_selftest_arguments, summary)
    _add_command(commands, "cache", None, _add_cache_arguments, "list or clear the kernel cache")
    return parser


def _show_warning(message: object, *rest: object, **more: object) -> None:
    print(f"gompute: warning: {message}", file=sys.stderr)


def _escape_unprintable_text() -> None:
    """Print an escape for each character that an output's encoding lacks, as a path or a name may have."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_utf8 = codecs.lookup(stream.encoding).name == "utf-8"
            if stream.errors == "strict" or (stream.errors == "surrogateescape" and not is_utf8):
                stream.reconfigure(errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    _escape_unprintable_text()
    parsed = _make_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = int(parsed.run(parsed))
            sys.stdout.flush()
            return status
    except BrokenPipeError:
        # The reader has gone, as `| head` does. Without this, Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (GomputeError, ValueError, TypeError, ImportError, OSError, Warning) as error:
        print(f"gompute: error: {format_error(error)}", file=sys.stderr)
    return 1
