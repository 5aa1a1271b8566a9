import pytest

import documents


@pytest.mark.parametrize("program", documents.programs("torch"))
def test_example(program, tmp_path):
    documents.run(program, tmp_path)


@pytest.mark.parametrize(
    "function",
    documents.public_names("alignloss.torch", "alignloss.torch.k2", "alignloss.transformers"),
)
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)
