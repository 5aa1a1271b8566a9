"""scikit-build-core's build backend, plus the choice of compilers. See docs/install.md."""

from __future__ import annotations

from collections.abc import Callable

import cpp_compiler
import cuda_toolkit
from cuda_toolkit import Settings
from scikit_build_core import build as base
from scikit_build_core.build import *  # noqa: F403  The hooks that need no change.


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*base.get_requires_for_build_wheel(config_settings), *_compilers(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*base.get_requires_for_build_editable(config_settings), *_compilers(config_settings)]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _with_compilers(
        lambda: base.build_wheel(wheel_directory, config_settings, metadata_directory),
        config_settings,
    )


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _with_compilers(
        lambda: base.build_editable(wheel_directory, config_settings, metadata_directory),
        config_settings,
    )


def _compilers(settings: Settings) -> list[str]:
    return cuda_toolkit.requires(settings) if cpp_compiler.own() else cpp_compiler.FROM_PYPI


def _with_compilers(build: Callable[[], str], settings: Settings) -> str:
    with cpp_compiler.chosen():
        if cpp_compiler.own():
            return cuda_toolkit.build_with_one(build, settings)
        return cuda_toolkit.build_without_a_host_compiler(build, settings)
