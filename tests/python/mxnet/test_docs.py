import pytest

import documents


@pytest.mark.parametrize("program", documents.programs("mxnet"))
def test_example(program, tmp_path):
    documents.run(program, tmp_path)


@pytest.mark.parametrize("function", documents.public_names("alignloss.mxnet"))
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)
