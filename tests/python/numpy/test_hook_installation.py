import os
import platform
import subprocess
import sys

import pytest

from alignloss import paths
from systems import IS_LINUX

FRAMEWORKS = ["jax", "mindspore", "mxnet", "tensorflow"]
TOOLKITS = ["espnet", "nemo", "speechbrain", "transformers"]
# With None in sys.modules, importing a submodule would fail otherwise than it does for users.
WITHOUT_MODULE = """
import sys

class Missing:
    def find_spec(self, name, *_):
        if name == {module!r}:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Missing())
"""


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "torch", "keras", "paddle", *TOOLKITS])
def test_import_without_the_framework_says_what_to_install(framework):
    module = "espnet2" if framework == "espnet" else framework
    program = WITHOUT_MODULE.format(module=module) + f"import alignloss.{framework}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"pip install '.[{framework}]'" in result.stderr.splitlines()[-1]


def test_one_wheel_carries_every_hook_and_says_where_its_files_are():
    command = [sys.executable, "-X", "utf8", "-m", "alignloss"]
    report = subprocess.check_output(command, encoding="utf-8")
    for framework in FRAMEWORKS:
        is_possible = IS_LINUX and (framework != "mxnet" or platform.machine() == "x86_64")
        assert (f"{framework} hook: built" in report) == is_possible
    for path in (paths.header(), paths.library(), paths.warpctc_library()):
        assert path.is_file()
        assert str(path) in report


def test_a_letter_that_the_output_cannot_encode_is_no_crash():
    program = "import alignloss.__main__ as m; m.paths.header = lambda: '\\u8bed'; m.main()"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"C header: \\u8bed" in subprocess.check_output(
        [sys.executable, "-c", program], env=environment
    )


def test_the_base_package_imports_no_framework():
    program = "import sys, alignloss; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {*FRAMEWORKS, "torch", "matplotlib"} & set(imported)
