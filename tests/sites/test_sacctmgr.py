"""The tables of sacctmgr, also after a trip through a spreadsheet."""

import pytest

from elastic.common.errors import InputError
from elastic.sites.slurm.sacctmgr import sacctmgr_rows
from elastic.sites.slurm.site import count_in


@pytest.mark.parametrize(
    "text",
    [
        "Name|MaxJobsPU\nsweep|10\n",
        '"Name"|"MaxJobsPU"\n"sweep"|"10"\n',
        "Name|MaxJobsPU\nsweep|10.0\n",
        "|\nName|MaxJobsPU\nsweep|10\n|\n",
        "NAME|MAXJOBSPU\nSweep|10\n",
        'Name,GrpTRES,MaxJobsPU\nsweep,"cpu=8,gres/gpu=4",10\n',
        "Our limits;;\nName;GrpTRES;MaxJobsPU\nsweep;cpu=8,gres/gpu=4;10\n;;\n",
        "Name\tGrpTRES\tMaxJobsPU\nsweep\tcpu=8,gres/gpu=4\t10\n",
        " Name MaxJobsPU\n----- ---------\nsweep        10\n$ sacctmgr show event\n",
    ],
)
def test_a_limit_is_read_however_it_was_saved(text):
    (row,) = sacctmgr_rows("qos.txt", text)
    assert (row["name"], count_in(row, "maxjobsperuser")) == ("sweep", 10)


def test_an_empty_file_is_refused():
    with pytest.raises(InputError, match="there is no header"):
        list(sacctmgr_rows("qos.txt", ""))


@pytest.mark.parametrize("count", ["ten", "1,000", "(jobs)", "2.5"])
def test_a_limit_that_is_no_count_is_refused_and_not_dropped(count):
    with pytest.raises(InputError, match="is no number of jobs") as refusal:
        list(sacctmgr_rows("qos.txt", f"Name|MaxJobsPU\nsweep|{count}\n"))
    assert count in str(refusal.value)


@pytest.mark.parametrize("cell", ["gres/gpu=four", "gres/gpu = 4", "gres/gpu=4;cpu=8", "4"])
def test_a_mistyped_limit_on_gpus_is_refused_and_not_dropped(cell):
    with pytest.raises(InputError, match="is no list of TRES"):
        list(sacctmgr_rows("qos.txt", f"Name|GrpTRES\nsweep|{cell}\n"))


def test_every_kind_of_tres_may_stand_beside_the_gpus():
    cell = "billing=100,gres/gpu:1g.10gb=7, license/matlab@db=2,mem=1.50T"
    (row,) = sacctmgr_rows("qos.txt", f"Name|GrpTRES\nsweep|{cell}\n")
    assert row["grptres"] == cell


def test_a_cell_too_long_for_a_spreadsheet_is_refused():
    with pytest.raises(InputError, match="parsable2"):
        list(sacctmgr_rows("qos.txt", "Name,MaxJobsPU\n" + "x" * 200_000))
