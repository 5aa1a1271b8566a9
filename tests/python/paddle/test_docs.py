import pytest

import documents


@pytest.mark.parametrize("function", documents.public_names("alignloss.paddle"))
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)
