import pytest

import documents


@pytest.mark.parametrize("program", documents.programs("mxnet"))
def test_example(program, tmp_path):
    documents.run(program, tmp_path)
