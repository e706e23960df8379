"""On a real GPU. One is enough."""

import subprocess

import pytest
import torch

from tests.test_divided import TRAINING
from tests.test_training import LOOP, SETUP, check_same_as_plain

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")]


def test_the_random_state_moves_on_without_starting_cuda_in_the_kernel(new_notebook):
    nb = new_notebook()
    draw = "%%distributed 1\ndraws.append(torch.rand(1, device=device).item())"
    for code in ("draws = []; torch.manual_seed(0)", draw, draw, "torch.manual_seed(0)", draw):
        nb.run(code)
    assert nb.get("torch.cuda.is_initialized()") is False
    assert nb.get("notebook_launcher(lambda: torch.ones(1).cuda().item(), 1, start_method='fork')") == [1]
    nb.run(
        "torch.manual_seed(0); plain = [torch.rand(1, device='cuda').item() for _ in range(3)]; torch.manual_seed(0); torch.rand(1, device='cuda')"
    )
    nb.run(draw)
    assert nb.get(
        "draws == [plain[0], plain[1], plain[0], plain[1]], torch.rand(1, device='cuda').item() == plain[2]"
    ) == (True, True)


@pytest.mark.parametrize(
    ("size", "method"), [(1, "forkserver"), (1, "spawn"), (torch.cuda.device_count() + 1, "forkserver")]
)
def test_a_launch_after_the_kernel_used_cuda(nb, size, method):
    nb.run("""
        x, where = torch.ones(5000, device="cuda"), torch.device("cuda:0")
        def job():
            dist.init_process_group("nccl"); dist.all_reduce(x); dist.barrier()
            return dist.get_backend(), x.device == where == nblaunch.device(), x.sum(), nblaunch.all_reduce(x).is_cuda
    """)
    cell = nb.run(f"backend, own, total, stays = notebook_launcher(job, {size}, start_method={method!r})[-1]")
    assert nb.get("backend, own, total.device.type, total.item(), stays") == (
        "gloo" if size > 1 else "nccl",
        True,
        "cpu",
        5000 * size,
        True,
    )
    assert "the notebook holds" in cell.text and ("sharing" in cell.text) == (size > 1) and "[rank" not in cell.text
    assert "has used CUDA" in nb.fail("notebook_launcher(job, start_method='fork')").error


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_tensors_keep_their_device_in_the_notebook(nb, home):
    nb.run(f"""
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2).requires_grad_(False)).to({home!r})
        before, view = model[0].weight.clone(), model[0].bias.data[:1]
    """)
    nb.run("""
        %%distributed 1
        model.append(nn.Linear(2, 1)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        loss = model(torch.randn(4, 2, device=device)).square().sum()
        loss.backward(); optimizer.step()
    """)
    tensors = "[*model.state_dict().values(), model[0].weight.grad, optimizer.state[model[3].weight]['exp_avg']]"
    assert nb.get(
        f"{{each.device.type for each in {tensors}}}, loss.device.type, torch.equal(before, model[0].weight)"
    ) == ({home}, "cpu", False)
    nb.run(f"model(torch.randn(4, 2, device={home!r})).sum().backward(); optimizer.step()")


def loop_on_gpu(shard):
    return LOOP.format(shard=shard).replace(
        "(net(x) - x.cos())", "x = x.to(nblaunch.device())\n        (net(x) - x.cos())"
    )


@pytest.mark.parametrize(("flags", "shard"), [("1", None), ("2", None), ("2", "optimizer"), ("2", "fsdp")])
def test_prepared_training_matches_a_plain_cell(nb, flags, shard):
    check_same_as_plain(nb, SETUP, loop_on_gpu(shard), flags, "atol=1e-5, rtol=1e-4")


def test_a_subclass_of_batch_norm_and_reentrant_checkpointing(nb):
    setup = "import torch.utils.checkpoint\nclass Norm(nn.BatchNorm1d): pass" + SETUP.replace(
        "nn.BatchNorm1d", "Norm"
    ).replace(
        "def forward(self, x): return self.layers(x)",
        "def forward(self, x): return torch.utils.checkpoint.checkpoint(self.layers[2:], self.layers[:2](x), use_reentrant=True)",
    )
    check_same_as_plain(nb, setup, loop_on_gpu(None), "2", "atol=1e-5, rtol=1e-4")


def test_frameworks_use_the_gpu(nb):
    nb.run("import accelerate, transformers, lightning as L")
    nb.run("""
        %%distributed 1 --mixed-precision bf16 --out seen
        accelerator = accelerate.Accelerator()
        seen = accelerator.device.type, accelerator.mixed_precision, L.Fabric().device.type
    """)
    assert nb.get("seen") == ("cuda", "bf16", "cuda")


def test_devices_count_within_cuda_visible_devices(new_notebook):
    name = subprocess.check_output(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True).split()[-1]
    nb = new_notebook(CUDA_VISIBLE_DEVICES=name)
    look = "lambda: (os.environ['CUDA_VISIBLE_DEVICES'], torch.cuda.is_available())"
    assert nb.get(f"notebook_launcher({look}, devices=[0]), notebook_launcher({look}, accelerator='cpu')") == (
        [(name, True)],
        [("", False)],
    )
    assert "no GPU 1" in nb.fail("%%distributed --gpus 1\npass").error


def test_out_of_memory_is_explained_and_memory_is_free_afterwards(nb):
    nb.run("held = torch.empty(2**28, device='cuda'); torch.cuda.empty_cache(); free = torch.cuda.mem_get_info()[0]")
    error = nb.fail(
        "%%distributed 1 --out free\nsome = torch.ones(2**29, device=device)\ntorch.empty(2**40, device=device)"
    ).error
    assert "OutOfMemoryError" in error and "notebook itself holds 1." in error
    assert nb.get("free - torch.cuda.mem_get_info()[0] < 2**26")
    nb.run("time.sleep(2)")  # spare ranks are up by now, and must hold nothing
    assert nb.get("free - torch.cuda.mem_get_info()[0] < 2**26")


def test_folds_share_a_gpu_and_each_sees_only_its_own(nb):
    nb.run("x = torch.ones(2, device='cuda')")
    fit = "lambda k: (torch.cuda.device_count(), (x * k + torch.ones(2, device='cuda:0')).sum().item())"
    assert nb.get(f"list(nblaunch.run_folds({fit}, 3, num_workers=2))") == [(1, 2), (1, 4), (1, 6)]


@pytest.mark.parametrize("size", [1, 2])
def test_kept_ranks_go_on_after_an_error(nb, size):
    nb.run("model = nn.Linear(1, 1)")
    nb.run(
        f"%%distributed {size} --keep\nnet = nblaunch.prepare(model)\nddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())"
    )
    step = "net.zero_grad(); x = torch.ones(1, device=device) + rank; net(x).backward(); ddp(x).backward()"
    nb.fail(f"%%distributed\nassert rank\n{step}")
    nb.run("nn.init.constant_(model.bias, 3)")
    nb.run(f"%%distributed\n{step}\nassert model.bias.item() == 3 and model.bias.is_cuda")
    nb.run("%distributed stop")
    assert nb.get("model.weight.grad.item(), model.weight.device.type") == ((size + 1) / 2, "cpu")


ON_THE_GPU = "\nmodel, plain, X = model.cuda(), plain.cuda(), X.cuda()"


@pytest.mark.parametrize("wrap", ["model", "nn.DataParallel(model)"])
def test_divided_training(nb, wrap):
    """Over NCCL with several GPUs, and over gloo with one."""
    nb.run(TRAINING + ON_THE_GPU)
    text = nb.run(f"%%distributed 2 --divide\ntrain({wrap});").text
    assert (
        nb.get("is_like_plain(model), nblaunch.last_run().divided") == (True, ["Sequential"])
        and "nblaunch:" not in text
    )


def test_divided_autocast_and_dropout(nb):
    nb.run(
        "model = nn.Sequential(nn.Conv2d(1, 64, 1), nn.BatchNorm2d(64), nn.Dropout()).cuda(); x = torch.rand(8, 1, 4, 4).cuda()"
    )
    nb.run("""
        %%distributed 2 --divide
        with torch.autocast("cuda"): out = model(x)
        torch.amp.GradScaler().scale(out.float().square().mean()).backward()
    """)
    assert nb.get("len((out == 0).flatten(1).unique(dim=0)), bool(model[1].weight.grad.isfinite().all())") == (8, True)
    assert nb.get("nblaunch.last_run().divided") == ["Sequential"]
