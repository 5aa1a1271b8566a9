import pytest

import documents


@pytest.mark.parametrize(
    "function",
    documents.public_names(
        "alignloss.nemo", "alignloss.espnet", "alignloss.speechbrain", "alignloss.funasr"
    ),
)
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)
