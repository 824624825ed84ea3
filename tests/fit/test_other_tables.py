import pytest

from elastic import InputError
from elastic.profiles import read_measurements
from elastic.profiles.readers import read_noise_table


def rows(path, **options):
    points = read_measurements(path, **options).points
    return sorted((p.gpus, p.nodes, p.local_batch, round(p.step_time, 9)) for p in points)


@pytest.mark.parametrize(
    "text",
    [
        "gpus,nodes,local_batch,step_time\n1,1,64,0.5\n16,2,4,0.25\n",
        "GPUs,Nodes,Local batch,Step time (ms)\n1,1,64,500\n16,2,4,250\n",
        "gpus,nodes,global_batch,throughput\n1,1,64,128\n16,2,64,256\n",
        "gpus,nodes,local_batch,images/sec\n1,1,64,128\n16,2,4,256\n",
        "gpus,nodes,batch,it/s\n1,1,64,2\n16,2,64,4\n",
        "global_batch_size,1,2,16,32\n64,2,0,4,\n",
        "batch,1.0,16 GPUs\n64,2,4\n",
        "batch,1E+00,gpus=16\n64,2,4\n",
        "A100 runs\nlocal_batch;1;16\n64;2,0;\n4;;4\n",
    ],
)
def test_other_peoples_columns_give_the_same_points(write, text):
    assert rows(write("m.csv", text)) == [(1, 1, 64, 0.5), (16, 2, 4, 0.25)]


def test_options_say_what_a_table_does_not(write):
    wide = write("wide.csv", "batch,1,8\n64,128,512\n256,256,1024\n")
    with pytest.raises(InputError, match="cannot be iterations a second"):
        read_measurements(wide)
    assert rows(wide, values="samples_per_s", gpus_per_node=4)[-1] == (8, 2, 32, 0.25)
    long = write("long.csv", "gpus,local_batch,step_time\n16,8,1\n")
    assert "on one node" in read_measurements(long).assumptions[0]
    assert (rows(long), rows(long, gpus_per_node=8)) == ([(16, 1, 8, 1)], [(16, 2, 8, 1)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus,batch_size,step_time\n2,64,1\n", "for one GPU or for all"),
        ("gpus,batch,step_time\n8,4,1\n", "line 2.*fewer samples than GPUs"),
        ("gpus,batch,throughput\n8,64,0\n", "line 2.*above zero"),
        ("batch,1,2\n64,2,-1\n", "line 2, column 2.*negative"),
    ],
)
def test_an_ambiguous_or_wrong_table_is_refused(write, text, message):
    with pytest.raises(InputError, match=message):
        read_measurements(write("m.csv", text))


def test_a_noise_table_is_read_by_phase_and_interpolated_between_batches(write):
    text = "progress,batch,noise_scale\n1,100,900\n0.25,300,300\n0.25,100,100\n1,300,900\n"
    noise = read_noise_table(write("noise.csv", text))
    # At batch 200: scale 200 and worth 300 / 400 at first, then scale 900 and worth 1000 / 1100.
    assert noise.phase_costs(200).tolist() == pytest.approx([0.25 * 4 / 3, 0.75 * 1.1])
    assert noise.phase_costs(100).sum() == pytest.approx(1)


def test_a_noise_table_that_stops_early_holds_to_the_end(write):
    noise = read_noise_table(
        write("n.csv", "progress,batch,noise_scale\n0.1,8,5\n0.3,8,7\n0.2,16,9\n")
    )
    assert noise.ends == (0.1, 0.2, 1)
    assert [phase.scales for phase in noise.phases] == [(5, 9), (7, 9), (7, 9)]
    with pytest.raises(InputError, match=r"line 2.*above 1"):
        read_noise_table(write("n.csv", "progress,batch,noise_scale\n50,8,5\n"))
