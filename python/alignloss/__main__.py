"""`python -m alignloss`: what this installation has, and its commands."""

import argparse
import io
import sys

from . import __version__, _binding, _check, _libraries, _run, _speech, get_num_threads, paths

_HOOKS = ("mxnet", "jax", "tensorflow", "mindspore")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="alignloss", description="With no command, says what this installation has."
    )
    commands = parser.add_subparsers(dest="command")
    commands.add_parser(
        "check",
        help="runs known answers through every backend and installed framework, and times them; "
        "the exit status is 1 if an answer is wrong",
    )
    about = "finds when each word of a transcript is spoken in a recording"
    _speech.add_arguments(commands.add_parser("align", help=about, description=f"It {about}."))
    about = "starts a program with our losses in each toolkit that it or its workers import"
    run = commands.add_parser("run", help=about, description=f"It {about}.")
    _run.add_arguments(run)
    if sys.argv[1:2] == ["run"]:
        _run.run(run, sys.argv[2:])
    options = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of a file's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        instruction_set = _binding.instruction_set()
    except RuntimeError as error:
        sys.exit(f"alignloss: {error}")
    if options.command == "align":
        sys.exit(_speech.run(options))
    if options.command == "check":
        sys.exit(0 if _check.run() else 1)
    built = _libraries.built()
    print(f"alignloss {__version__}")
    print(f"instruction set: {instruction_set}")
    print(f"threads: {get_num_threads()}")
    print(f"backends: {'cpu, cuda, cudnn' if 'cuda' in built else 'cpu (not built: cuda, cudnn)'}")
    for hook in _HOOKS:
        print(f"{hook} hook: {'built' if hook in built else 'not built'}")
    print(f"C header: {paths.header()}")
    print(f"C library: {paths.library()}")
    print(f"warp-ctc library: {paths.warpctc_library()}")


if __name__ == "__main__":
    main()
