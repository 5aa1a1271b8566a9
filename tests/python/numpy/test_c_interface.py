"""The installed header and library, as a C program meets them."""

import re
import subprocess

from alignloss import paths
from systems import needs_cc

PROGRAM = """
#include "alignloss.h"
int main(void) {
  alignloss_status (*validate)(const alignloss_problem*) = alignloss_validate;
  alignloss_problem problem = {.classes = 2, .wildcard = 1};
  if (validate(&problem) != ALIGNLOSS_INVALID_ARGUMENT) return 1;
  problem.wildcard = 2;
  return validate(&problem);
}
"""


def run(folder, header, *flags):
    (folder / "alignloss.h").write_text(header)
    (folder / "program.c").write_text(PROGRAM)
    library = (paths.library(), f"-Wl,-rpath,{paths.library().parent}")
    subprocess.run(["cc", "program.c", *flags, *library], cwd=folder, check=True)
    return subprocess.run([folder / "a.out"], capture_output=True, text=True)


@needs_cc
def test_a_pointer_to_a_function_reaches_every_field(tmp_path):
    assert run(tmp_path, paths.header().read_text(), "-Wall", "-Werror").returncode == 0


@needs_cc
def test_a_program_built_against_another_header_does_not_run(tmp_path):
    for suffix in ('""', '"_sized"', '"_v1000"'):
        header = re.sub(
            r"(define ALIGNLOSS_SYMBOL_SUFFIX) .*", rf"\1 {suffix}", paths.header().read_text()
        )
        result = run(tmp_path, header, "-Wl,--unresolved-symbols=ignore-all", "-Wl,-z,now", "-pie")
        assert result.returncode not in (0, 1)


def test_every_function_that_takes_a_struct_has_the_suffix():
    declarations = re.findall(r"^ALIGNLOSS_API [^;]*;", paths.header().read_text(), re.M)
    with_structs = [text for text in declarations if "alignloss_problem" in text]
    assert with_structs
    for text in with_structs:
        name = re.search(r"(\w+)\(", text)[1]
        assert f"ALIGNLOSS_SYMBOL({name})" in text
