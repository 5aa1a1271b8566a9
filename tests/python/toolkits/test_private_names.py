"""The newest PyTorch, which this folder's environment has, still has each private name we use."""

import ast
import operator
import re
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch._functorch.eager_transforms
import torch.fx.experimental.symbolic_shapes

import alignloss
from alignloss.torch._autograd import internals

SOURCE = Path(internals.__file__).read_text()
LOOKED_UP = sorted(set(re.findall(r'_find\(\s*"([\w.]+)"', SOURCE)))
with torch._subclasses.FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()):
    FAKE = torch.empty(1)
# The names that are read from an object, and such an object.
OWNERS = {
    "_backward_cls": type("Function", (torch.autograd.Function,), {}),
    "_cdata": torch.empty(1).untyped_storage(),
    "_current_level": torch.autograd.forward_ad,
    "_dynamo_marked_constant": torch.compiler.assume_constant_result(lambda: 0),
    "_forward_pre_hooks": torch.nn.Module(),
    "_has_compatible_shallow_copy_type": torch.ops.aten,
    "_mode_key": FAKE.fake_mode,
    "_op_dk": torch.ops.aten.add.Tensor,
    "_schema": torch.ops.aten.add.Tensor,
    "create_unbacked_symint": FAKE.fake_mode.shape_env,
}


@pytest.mark.parametrize("name", LOOKED_UP)
def test_a_name_that_we_look_up_exists(name):
    assert operator.attrgetter(name)(torch) is not None


@pytest.mark.parametrize("name", OWNERS)
def test_a_private_attribute_exists(name):
    assert hasattr(OWNERS[name], name) and name in SOURCE


def test_those_are_all_the_private_names_that_we_use():
    assert set(re.findall(r'[."](_[a-z]\w*)', re.sub(r'_find\(\s*"[\w.]+"', "", SOURCE))) <= {
        *OWNERS
    }
    for path in Path(alignloss.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)):
                text = ast.unparse(node)
                assert not re.match(r"(from |import )?torch(\.\w+)*\._[a-zA-Z]", text), (path, text)


def test_code_that_asks_for_a_stand_ins_memory_is_told_to_unfuse():
    logits = alignloss.torch.fuse(torch.nn.Linear(4, 9))(torch.randn(2, 5, 4))
    with pytest.raises(RuntimeError, match=r"alignloss\.torch\.unfuse"):
        torch.utils.dlpack.to_dlpack(logits)
