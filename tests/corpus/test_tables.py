"""A verdict is the same, word for word, whether the histories are kept as lists or as tables."""

import pytest

import wedgewatch
from wedgewatch.collectors.specimens import compact

from .cases import CASES


@pytest.mark.parametrize("name", list(CASES)[::11])
def test_case(name, tmp_path, monkeypatch):
    folder, verdicts = CASES[name].write(tmp_path), []
    for short in (0, 10**9):
        monkeypatch.setattr(compact, "SHORT", short)
        verdicts.append(wedgewatch.triage(folder))
    assert verdicts[0] == verdicts[1]
