"""The tables of sacctmgr, also after a trip through a spreadsheet."""

import pytest

from elastic.common.errors import InputError
from elastic.sites.slurm.site import count_in, sacctmgr_rows


@pytest.mark.parametrize(
    "text",
    [
        "Name|MaxJobsPU\nsweep|10\n",
        '"Name"|"MaxJobsPU"\n"sweep"|"10"\n',
        "Name|MaxJobsPU\nsweep|10.0\n",
        "|\nName|MaxJobsPU\nsweep|10\n|\n",
    ],
)
def test_a_limit_is_read_however_it_was_saved(text):
    (row,) = sacctmgr_rows("qos.txt", text)
    assert (row["name"], count_in(row, "maxjobsperuser")) == ("sweep", 10)


def test_an_empty_file_is_refused():
    with pytest.raises(InputError, match="there is no header"):
        list(sacctmgr_rows("qos.txt", ""))
