import datetime

import pytest

from nblaunch import OptionError, system
from nblaunch.flags import parse_line
from nblaunch.planning.group import describe_group
from nblaunch.planning.hardware import Hardware, detect, tpu_holders
from nblaunch.planning.options import parse_options
from nblaunch.planning.plan import make_plan

TWO_GPUS, V5E_8, V3_8, ONE_CHIP = Hardware(gpus=2), Hardware(0, 8, 8), Hardware(0, 4, 8), Hardware(0, 1, 1)
NONE = Hardware()
COLAB_NODE = {"COLAB_TPU_ADDR": "127.0.0.1:8470"}


def plan(hardware=NONE, environment=None, platform="linux", **options):
    return make_plan(parse_options(options), hardware, environment or {}, platform)


@pytest.mark.parametrize(
    ("given", "line"),
    [
        ({}, "1 rank on CPU (gloo, forkserver)"),
        ({"platform": "darwin", "num_processes": 2}, "2 ranks on CPU (gloo, spawn)"),
        ({"hardware": TWO_GPUS}, "2 ranks on GPUs 0-1 (nccl, forkserver)"),
        ({"hardware": TWO_GPUS, "num_processes": 1}, "1 rank on GPU 0 (nccl, forkserver)"),
        ({"hardware": TWO_GPUS, "num_processes": 3}, "3 ranks sharing GPUs 0-1 (gloo, forkserver)"),
        ({"hardware": TWO_GPUS, "devices": [1]}, "1 rank on GPU 1 (nccl, forkserver)"),
        ({"hardware": TWO_GPUS, "accelerator": "CPU", "start_method": "fork"}, "1 rank on CPU (gloo, fork)"),
        ({"hardware": V5E_8}, "8 ranks on TPU (xla, forkserver)"),
        ({"hardware": V3_8}, "8 ranks on TPU (xla, forkserver)"),
        ({"hardware": V5E_8, "devices": [3]}, "1 rank on TPU (xla, forkserver)"),
        ({"hardware": ONE_CHIP, "environment": {"COLAB_TPU_1VM": "1"}}, "1 rank on TPU (xla, forkserver)"),
        ({"environment": {"COLAB_TPU_1VM": "", "COLAB_TPU_ADDR": ""}}, "1 rank on CPU (gloo, forkserver)"),
        ({"environment": COLAB_NODE}, "8 ranks on TPU (xla, fork)"),
        ({"environment": COLAB_NODE, "accelerator": "cpu"}, "1 rank on CPU (gloo, forkserver)"),
        (
            {"environment": {"PJRT_DEVICE": "CPU"}, "accelerator": "tpu", "num_processes": 3},
            "3 ranks on TPU (xla, forkserver)",
        ),
    ],
)
def test_plans(given, line):
    assert repr(plan(**given)) == line


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(({"num_processes": count}, "from 1 to 128") for count in (0, -1, 100_000, 2.5, True, "two")),
        ({"accelerator": "cuda"}, "torch sees none"),
        ({"hardware": TWO_GPUS, "devices": [0, 5]}, "no GPU 5"),
        ({"hardware": TWO_GPUS, "devices": [0, 0]}, "different device ids"),
        ({"accelerator": "cpu", "devices": [0]}, "on the CPU"),
        ({"accelerator": "tpu"}, "has none"),
        ({"hardware": V5E_8, "num_processes": 4}, "1 or 8 cores, not 4"),
        ({"hardware": ONE_CHIP, "num_processes": 8}, "1 core, not 8"),
        ({"hardware": V5E_8, "devices": [8]}, "no TPU chip 8"),
        ({"start_method": "frok"}, "'forkserver', 'spawn', 'fork'"),
        ({"mixed_precision": "fp7"}, "'bf16'"),
        ({"timeout": float("nan")}, "positive"),
        ({"node_rank": 1}, "less than num_nodes"),
    ],
)
def test_refusals_name_the_cause(given, cause):
    with pytest.raises(OptionError, match=cause):
        plan(**given)


def test_a_mistyped_keyword_gets_the_right_one():
    with pytest.raises(TypeError, match="Did you mean num_processes"):
        plan(num_process=2)


def test_values_as_people_write_them():
    options = parse_options({"use_port": "29501", "timeout": datetime.timedelta(minutes=1), "env": {"A": 1}})
    assert (options.use_port, options.timeout, options.env) == (29501, 60, {"A": "1"})


def test_secrets_are_in_no_repr_or_error():
    assert "hunter2" not in repr(plan(env={"TOKEN": "hunter2"}).options)
    with pytest.raises(OptionError) as error:
        plan(env="TOKEN hunter2")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("2", {"num_processes": 2}),
        ("-n2 --CPU  # two, isn't it?", {"num_processes": 2, "accelerator": "cpu"}),
        ("--num_processes=3 --Start-Method=Spawn", {"num_processes": 3, "start_method": "spawn"}),
        ("--tpu", {"num_processes": None, "accelerator": "tpu"}),
        ("--tpu 8", {"num_processes": 8, "accelerator": "tpu"}),
        ("--gpus 0, 1", {"devices": (0, 1), "accelerator": "cuda"}),
        ("--gpus [0, 1] 4", {"devices": (0, 1), "num_processes": 4}),
        ("--env A=#fff --env 'B=x # y' --debug", {"env": {"A": "#fff", "B": "x # y"}, "debug": True}),
    ],
)
def test_magic_lines(line, expected):
    options = parse_options(parse_line(line).options)
    assert {name: getattr(options, name) for name in expected} == expected


def test_names_on_the_magic_line():
    line = parse_line("--out a, b --gather c ,d --gather e")
    assert (line.out, line.gather) == (("a", "b"), ("c", "d", "e"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--gahter a", "Did you mean --gather"),
        ("2 -n 3", "several numbers"),
        ("--cpu --tpu", "not allowed with"),
        ("--out a.b", "variable names"),
        ("--timeout", "expected one argument"),
        ("--env 'A", "closing quotation"),
    ],
)
def test_bad_magic_lines(line, cause):
    with pytest.raises(OptionError, match=cause):
        parse_line(line)


def test_chosen_gpus_are_renumbered_within_those_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-ab12,7")
    group = describe_group(plan(Hardware(gpus=3), devices=[2, 1]))
    assert group.environment["CUDA_VISIBLE_DEVICES"] == "7,GPU-ab12"


def test_kaggles_tpu_presets_stay_out_of_the_ranks(monkeypatch):
    for name, value in {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0", "XLA_USE_BF16": "1"}.items():
        monkeypatch.setenv(name, value)
    variables = describe_group(plan(V5E_8)).environment
    assert not {"TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID", "TORCHELASTIC_RUN_ID"} & variables.keys()
    assert variables["XLA_USE_BF16"] == "1"
    assert describe_group(plan(V5E_8, devices=[3])).environment["TPU_VISIBLE_CHIPS"] == "3"


@pytest.mark.parametrize(
    ("device_id", "chips", "cores"), [("0x0063", 8, 8), ("0x006f", 1, 1), ("0x0027", 4, 8), ("0x005e", 4, 4)]
)
def test_tpu_chips_are_counted_on_the_pci_bus(tmp_path, device_id, chips, cores):
    network_card, bridge = ("0x1ae0", "0x0042"), ("0x8086", "0x0063")
    for slot, (vendor, device) in enumerate([network_card, bridge, *[("0x1ae0", device_id)] * chips]):
        (folder := tmp_path / f"0000:00:{slot:02x}.0").mkdir()
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "device").write_text(f"{device}\n")
    assert detect(tmp_path)[1:] == (chips, cores)


def test_who_holds_the_tpu(tmp_path):
    for pid, target in {7: "/dev/vfio/0", 8: "/dev/vfio/vfio", 9: "/dev/accel3", 10: "/dev/null"}.items():
        (tmp_path / str(pid) / "fd").mkdir(parents=True)
        (tmp_path / str(pid) / "fd" / "5").symlink_to(target)
    assert tpu_holders(tmp_path) == [7, 9]


def test_a_containers_limit_bounds_free_memory(tmp_path):
    for name, text in {"max": "1000", "current": "900", "stat": "anon 700\ninactive_file 200"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert system.free_memory(tmp_path) == 300
