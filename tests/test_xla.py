"""Real xmp.spawn, on XLA's CPU runtime. Its own collectives across replicas hang there, so none is used."""

import pytest

from tests.test_training import LOOP, SETUP, check_same_as_plain

pytestmark = pytest.mark.xla


@pytest.fixture
def tpu(nb):
    nb.run(
        "os.environ['PJRT_DEVICE'] = 'CPU'\nimport torch_xla, torch_xla.runtime as xr, torch_xla.core.xla_model as xm"
    )
    return nb


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
def test_each_replica_thread_has_its_own_everything(tpu, method):
    tpu.run("notes = []\nclass Who:\n    def ask(self): return mine")
    tpu.run(f"""
        %%distributed --tpu 8 --start-method {method} --gather seen
        mine = rank; notes.append(rank)
        nblaunch.barrier()
        print("core", rank)
        seen = xr.global_ordinal(), Who().ask(), notes, nblaunch.all_reduce(1), torch.ones(1, device=device) * rank
    """)
    assert tpu.get("[(*each[:4], each[4].device.type, each[4].item()) for each in seen]") == [
        (r, r, [r], 8, "cpu", r) for r in range(8)
    ]
    assert tpu.get("nblaunch.last_run().logs(5), notes") == ("core 5\n", [0])


def test_the_colab_rule(new_notebook):
    nb = new_notebook(PJRT_DEVICE="CPU", COLAB_TPU_ADDR="127.0.0.1:8470")
    nb.run("vars(sys)['kernel_only'] = 1")
    assert nb.get("notebook_launcher(lambda index: (index, hasattr(sys, 'kernel_only')), 8)") == [
        (r, True) for r in range(8)
    ]


@pytest.mark.parametrize(
    "move",
    [
        "net, batches = nblaunch.prepare(model, loader)",
        "net, batches = model.to(device), loader; optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.5)",
    ],
)
def test_one_core_trains_as_the_cpu_does(tpu, move):
    tied = "model[1].weight = model[0].weight" if "prepare" in move else ""
    setup = f"""
        torch.manual_seed(0)
        model, device = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.device("cpu"); {tied}
        weight, loader = model[0].weight, torch.utils.data.DataLoader(torch.randn(16, 2), 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    """
    loop = f"{move}\nfor x in batches:\n    optimizer.zero_grad(); net(x.to(device)).square().mean().backward(); optimizer.step()"
    tpu.run(setup)
    tpu.run(loop + "\nplain = model.state_dict()")
    tpu.run(setup)
    tpu.run(
        f"%%distributed --tpu 1\n{loop}\nimport torch_xla.debug.metrics as metrics\nsteps = metrics.counter_value('MarkStep')"
    )
    tpu.run("torch.testing.assert_close(model.state_dict(), plain)")
    assert tpu.get(
        "model[0].weight is weight is optimizer.param_groups[0]['params'][0], weight in optimizer.state"
    ) == (True, True)
    assert "prepare" not in move or tpu.get("steps") >= 4


def test_several_replicas_train_as_the_cpu_does(tpu):
    # In order, since replica threads all draw from one generator.
    setup, loop = SETUP.replace("shuffle=True", ""), LOOP.format(shard=None).replace("shard=None", "train=True")
    check_same_as_plain(tpu, setup, loop, "--tpu 4", "atol=1e-5, rtol=1e-4")


def test_a_replica_that_replies_leaves_the_others_models_alone(tpu):
    tpu.run("""
        def wait_for(name):
            while not Path(name).exists(): time.sleep(0.01)
        class SlowToPickle:
            def __reduce__(self):
                Path("replying").touch(); wait_for("looked")
                return int, ()
        def job():
            net = nblaunch.prepare(nn.Linear(1, 1))
            if nblaunch.rank() == 0: return SlowToPickle()
            wait_for("replying"); where = net.weight.device.type; Path("looked").touch()
            return where
    """)
    assert tpu.get("notebook_launcher(job, 2, accelerator='tpu')") == [0, "xla"]


def test_prepared_loaders_divide_batches_among_replicas(tpu):
    tpu.run("loader = torch.utils.data.DataLoader(range(16), 8, shuffle=True)")
    tpu.run(
        "%%distributed --tpu 4 --gather seen\nseen = [(x.device.type, x.tolist()) for x in nblaunch.prepare(loader)]"
    )
    batches = [batch for each in tpu.get("seen") for batch in each]
    assert {kind for kind, _ in batches} == {"xla"} and sorted(i for _, rows in batches for i in rows) == list(
        range(16)
    )


def test_code_written_for_xmp_spawn(tpu):
    tpu.run("""
        import torch_xla.distributed.xla_multiprocessing as xmp
        WRAPPED, SERIAL = xmp.MpModelWrapper(nn.Linear(1, 1)), xmp.MpSerialExecutor()
        def _mp_fn(index, flags):
            model = WRAPPED.to(torch_xla.device())
            optimizer = torch.optim.SGD(model.parameters(), 1)
            model(torch.ones(1, device=torch_xla.device())).backward()
            xm.optimizer_step(optimizer, barrier=True); xm.rendezvous("done")
            return SERIAL.run(lambda: flags), xm.mesh_reduce("n", 2, sum), dist.get_backend(), os.environ["XLA_USE_BF16"]
    """)
    assert tpu.get("notebook_launcher(_mp_fn, 1, args=['a'], accelerator='tpu', mixed_precision='bf16')") == [
        ("a", 2, "xla", "1")
    ]


def test_errors_deaths_and_interrupts(tpu):
    assert (
        "rank 3 raised ZeroDivisionError" in tpu.fail("%%distributed --tpu 4\n1 / (rank - 3)\nnblaunch.barrier()").error
    )
    assert (
        "SIGABRT"
        in tpu.fail("%%distributed --tpu 4\nnblaunch.barrier()\nif rank == 2: os.abort()\nnblaunch.barrier()").error
    )
    cell = tpu.start(
        "%%distributed --tpu 4\nstep = 7\nnblaunch.barrier(); Path('busy').touch()\nwhile True: time.sleep(0.01)"
    )
    cell.until(lambda: tpu.exists("busy"))
    tpu.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt" and "ranks 0-3:" in cell.error and tpu.get("step") == 7


def test_folds(tpu):
    fit = "lambda k: (torch.ones(1, device=nblaunch.device()) * k).item()"
    assert tpu.get(f"list(nblaunch.run_folds({fit}, 3, accelerator='tpu', num_workers=2))") == [0, 1, 2]


def test_kept_ranks(tpu):
    tpu.run("%%distributed --tpu 4 --keep\nmine = torch.ones(1, device=device) * rank")
    tpu.run("%%distributed --gather seen\nmine += 1\nseen = mine.device.type, mine.item()")
    assert tpu.get("seen") == [("xla", 1 + rank) for rank in range(4)]
    tpu.fail("%%distributed\nassert rank")
    assert "XLA" in tpu.fail("%%distributed\npass").error
    tpu.run("%distributed stop")
    assert tpu.get("mine.tolist()") == [1]
