"""Where commands put their files."""

import pytest

from anyrank.general_util.errors import UserError
from tests.support import run_command


@pytest.mark.parametrize(
    "command",
    [
        "train run_dir=s3://lab/a",
        "train -m seed=0,1 run_dir=s3://lab/a",
        "report . --output s3://lab/a",
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="URL"):
        if run_command(*command.split()) == 2:  # A sweep prints its error.
            raise UserError(capsys.readouterr().err)
    assert list(tmp_path.iterdir()) == []
