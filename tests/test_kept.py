"""Ranks that stay up between cells, and runs in the background."""

import pytest


@pytest.fixture
def nb(nb):
    yield nb
    nb.run("%distributed stop --discard")


def test_state_stays_in_the_ranks_until_asked_for(nb):
    nb.run("model, gone = nn.Linear(1, 1), 1")
    cell = nb.run(
        "%%distributed 2 --keep\nguard, mine = threading.Lock(), 10 + rank\nnn.init.constant_(model.bias, 7)\ndel gone\nmine"
    )
    assert cell.outputs[-1]["text/plain"] == "10"
    status = nb.run("%distributed status").text
    assert (
        "2 ranks" in status
        and "Only in the ranks: `guard`, `mine`" in status
        and "Newer in the ranks: `model`" in status
    )
    nb.run("%%distributed --gather total --out model\nwith guard: total = nblaunch.all_reduce(mine)")
    assert nb.get("total, model.bias.item()") == ([21, 21], 7)
    status = nb.run("%distributed status").text
    assert "`guard`, `mine`" in status and "Newer in the ranks: `gone`." in status
    nb.run("%%distributed\nassert total == 21\nnn.init.constant_(model.bias, 8);")
    assert "Brought back `model`, `guard`, `mine`" in nb.run("%distributed stop").text
    assert nb.get("mine, model.bias.item(), 'gone' in globals(), total") == (10, 8, False, [21, 21])
    assert "No ranks" in nb.run("%distributed status").text


def test_an_import_makes_nothing_stale_and_a_failure_shows_the_plan(nb):
    assert "kept" in nb.run("%%distributed 2 --keep\npass").text
    nb.run("%%distributed\nimport os")
    assert "Newer" not in nb.run("%distributed status").text
    assert "ranks on" in nb.fail("%%distributed\n1 / 0").text
    nb.run("%distributed stop")


@pytest.mark.parametrize(
    "reader",
    [
        "seen = weights.item()",
        "seen = look()",
        "seen = holder['deep'][0].item()",
        "seen = view.item()",
        "seen = globals()['wei' + 'ghts'].item()",
        "seen = get_ipython().user_ns['wei' + 'ghts'].item()",
        "%time seen = look()",
        "%%capture\nseen = look()",
        "seen = notebook_launcher(look, 1)[0]",
        "%%distributed --folds 1 --gather all_seen\nall_seen = look()",
        "%%distributed --setup\nseen = look()",
    ],
)
def test_whatever_reads_kept_state_gets_it_first(nb, reader):
    nb.run(
        "weights, other = torch.zeros(1), [0]; holder, view = {'deep': [weights]}, weights.numpy()\ndef look(): return weights.item()"
    )
    nb.run("%%distributed 2 --keep\nweights += 1; other[0] = 1")
    nb.run(reader)
    nb.run("%distributed clear-setup")
    assert nb.get("all_seen[0]" if "folds" in reader else "seen") == 1
    assert "ghts'" in reader or "Newer in the ranks: `other`." in nb.run("%distributed status").text


def test_a_reset_in_the_notebook_reaches_the_ranks(nb):
    nb.run("step, losses = 0, []")
    nb.run("%%distributed 2 --keep\nstep += rank; losses.append(rank)")
    nb.run("step = 0; losses.clear()")
    nb.run("%%distributed --gather seen\nseen = step, list(losses)")
    assert nb.get("seen") == [(0, [])] * 2


FAULTS = {
    "no memory in the notebook": (
        "patch = mock.patch('nblaunch.run.group_run.fits_in_memory', lambda _: False); patch.start()", "pass", "patch.stop()", "memory",
    ),
    "no room in a rank": (
        "from nblaunch.shipping import reply",
        "write = reply.write_parcel\ndef failing(*arguments):\n    if rank and os.path.exists('full'): raise OSError(28, 'No space left')\n"
        "    return write(*arguments)\nreply.write_parcel = failing",
        "os.remove('full')", "No space left",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_what_cannot_come_back_now_stays_in_the_ranks(nb, name):
    in_notebook, in_ranks, repair, cause = FAULTS[name]
    nb.run("from unittest import mock\nrows = np.zeros(2)")
    nb.run("%%distributed 2 --keep\nrows[rank] = 1\n" + "from nblaunch.shipping import reply\n" + in_ranks)
    nb.run("Path('full').touch()\n" + in_notebook)
    assert cause in nb.fail("%distributed stop").error
    assert "wasn't run" in nb.fail("Path('ran').touch(); rows").error and not nb.exists("ran")
    nb.run(repair)
    assert nb.get("rows.tolist()") == [1, 1]


def test_a_refused_cell_and_a_deleted_folder_lose_nothing(nb):
    nb.run("os.mkdir('brief'); os.chdir('brief'); config, rows = {'lr': 1}, []")
    nb.run("%%distributed 2 --keep\nrows.append(config['lr'])")
    nb.run("config['lr'] = 2")
    assert "log_dir" in nb.fail("%%distributed --log-dir /proc/nowhere\npass").error
    nb.run("%%distributed\nrows.append(config['lr'])")
    nb.run("os.rmdir(os.getcwd())")
    assert "folder has been deleted" in nb.fail("%%distributed\npass").error
    nb.run("%distributed stop")
    assert "folder has been deleted" in nb.fail("notebook_launcher(print, 1)").error
    assert nb.get("os.chdir('..'), rows") == (None, [1, 2])


@pytest.mark.parametrize("reader", ["%distributed stop", "slow, Path('ran').touch()"])
def test_an_interrupt_while_values_come_back_leaves_the_ranks_up(nb, reader):
    nb.run("""
        %%distributed 2 --keep
        class Slow:
            def __getstate__(self):
                Path("sending").touch()
                while not os.path.exists("go"): time.sleep(0.02)
        slow, n = Slow(), 1
    """)
    cell = nb.start(reader).until(lambda: nb.exists("sending"))
    nb.interrupt()
    cell.until(lambda: "still sending" in cell.widgets)
    (nb.folder / "go").touch()
    assert cell.finish().error_name == "KeyboardInterrupt" and not nb.exists("ran")
    nb.run("%%distributed\nn = nblaunch.all_reduce(n); dist.barrier()")
    assert nb.get("n") == 2


def test_replaced_arrays_are_freed_on_both_sides(nb):
    nb.run("import weakref\nbig = np.zeros(3_000_000); first = weakref.ref(big)")
    nb.run("%%distributed 2 --keep\nimport weakref; theirs = weakref.ref(big)")
    for _ in range(2):
        nb.run("big = big + 1")
        nb.run("%%distributed --gather is_freed\nis_freed = big is not None and theirs() is None")
    assert nb.get("first() is None, is_freed") == (True, [True, True])


def test_exit_hooks_run_at_stop(nb):
    nb.run("%%distributed 2 --keep\nlog = open(f'log{rank}', 'w'); log.write('x');")
    nb.run("%distributed stop")
    assert [(nb.folder / f"log{rank}").read_text() for rank in (0, 1)] == ["x", "x"]


def test_what_the_notebook_changed_is_sent_and_nothing_else(nb):
    nb.run("""
        config, X, step, model = {"lr": 1}, np.zeros(10**6), 0, nn.Linear(1, 1)
        def rate(): return config["lr"] + later
    """)
    nb.run(
        "%%distributed 2 --keep\nholder = [config, X, model, rate]\nstep += 5\ntorch.manual_seed(rank); torch.set_default_dtype(torch.float64)"
    )
    nb.run("config['lr'] = 5; later = 100; os.environ['NEW'] = 'yes'\noptimizer = torch.optim.SGD(model.parameters())")
    look = (
        "%%distributed --gather seen\nseen = holder[0]['lr'], rate(), step, holder[1][-1].item(), os.environ.get('NEW')"
    )
    assert "KiB sent" in nb.run(look + "; time.sleep(0.2)").text  # long enough to show its plan line
    assert nb.get("seen") == [(5, 105, 5, 0, "yes")] * 2
    nb.run("X[-1] = 3; step = 0; del os.environ['NEW']\ndef rate(): return -1")
    nb.run(look)
    assert nb.get("seen") == [(5, -1, 0, 3, None)] * 2
    nb.run("X[-1] = 4")
    nb.run(
        "%%distributed --gather seen\nseen = X[-1].item(), optimizer.param_groups[0]['params'][0] is holder[2].weight, torch.rand(1)"
    )
    assert nb.get("[each[:2] for each in seen], seen[0][2].item() != seen[1][2].item(), str(seen[0][2].dtype)") == (
        [(4, True)] * 2,
        True,
        "torch.float64",
    )


def test_changes_on_both_sides_follow_each_other(nb):
    nb.run("weights = torch.zeros(1)")
    nb.run("%%distributed 2 --keep\nweights += 1")
    nb.run("weights += 10")
    nb.run("%%distributed\nweights *= 2")
    assert nb.get("weights.item()") == 22


def test_what_came_out_and_changed_in_the_notebook_goes_back_whole(nb):
    nb.run("%%distributed 2 --keep --out made\nmade = [rank]")
    nb.run("%%distributed --gather seen\nseen = list(made)")
    assert nb.get("made, seen") == ([0], [[0], [1]])
    for expected in ([0, 9], [0, 9, 9]):
        nb.run("made.append(9)")
        nb.run("%%distributed --gather seen\nseen = list(made)")
        assert nb.get("seen") == [expected] * 2


def test_stop_respects_the_notebooks_newer_bindings_and_discard(nb):
    nb.run("%%distributed 2 --keep\na = b = 1")
    nb.run("a = 2\n%distributed stop")
    nb.run("%%distributed 1 --keep\nb = 3")
    nb.run("%distributed stop --discard")
    assert nb.get("a, b") == (2, 1)


@pytest.mark.parametrize("wrap", ["nblaunch.prepare", "nn.parallel.DistributedDataParallel"])
@pytest.mark.parametrize("ending", ["error", "interrupt"])
def test_training_goes_on_after_a_cell_is_cut_short(nb, wrap, ending):
    nb.run(f"""
        %%distributed 3 --keep --cpu
        net = {wrap}(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
        def step():
            optimizer.zero_grad(); net(torch.tensor([float(rank)])).sum().backward(); optimizer.step()
        step(); step()
    """)
    fault = "1 / 0" if ending == "error" else "Path('busy').touch(); time.sleep(999)"
    cell = nb.start(
        f"%%distributed\nif rank == 1:\n    optimizer.step(); time.sleep(0.3); {fault}\nif rank == 0: step()"
    )
    if ending == "interrupt":
        cell.until(lambda: nb.exists("busy"))
        nb.interrupt()
    assert ("ZeroDivisionError" if ending == "error" else "KeyboardInterrupt") in cell.finish().error
    nb.run(
        "%%distributed --gather seen\nstep(); dist.barrier()\nweight = next(net.parameters())\nseen = weight.grad.item(), weight.item()"
    )
    assert nb.get("len(set(seen)), seen[0][0]") == (1, 1)


def test_a_sharded_model_stays_sharded_when_it_is_brought_out(nb):
    nb.run("model = nn.Linear(4, 4); nn.init.zeros_(model.weight)")
    nb.run(
        "%%distributed 2 --keep --cpu\nnet = nblaunch.prepare(model, shard='fsdp')\noptimizer = torch.optim.SGD(net.parameters(), 1)"
    )
    step = "optimizer.zero_grad(); net(torch.ones(1, 4)).sum().backward(); optimizer.step()"
    for expected in (-16, -32):
        nb.run(f"%%distributed --out model\n{step}\nassert hasattr(net.weight, 'to_local')")
        assert nb.get("model.weight.sum().item(), type(model).__name__") == (expected, "Linear")
    nb.fail(f"%%distributed\n{step}\nassert rank")
    assert "sharded model" in nb.fail("%%distributed\npass").error
    nb.run("%distributed stop")
    assert nb.get("model.weight.sum().item()") == -48


def test_the_notebook_cannot_reach_past_a_sharded_model(nb):
    nb.run("model = nn.Linear(4, 4); optimizer = torch.optim.SGD(model.parameters())")
    nb.run("%%distributed 2 --keep --cpu\nnblaunch.prepare(model, optimizer, shard='fsdp');")
    nb.run("optimizer.param_groups[0]['lr'] = 5; model.eval()(torch.ones(4)).sum().backward()")
    nb.run("%%distributed\nassert optimizer.param_groups[0]['lr'] == 5 and not model.training")
    nb.run("other = torch.optim.SGD(model.parameters())")
    assert "another form" in nb.fail("%%distributed\nother.step()").error
    nb.run("nn.init.zeros_(model.bias);")
    assert "changed `model`" in nb.fail("%%distributed\npass").error


def test_a_dead_rank_or_another_count_is_said_and_loses_nothing(nb):
    nb.run("%%distributed 2 --keep\nx = 5")
    assert "%distributed stop" in nb.fail("%%distributed 3\npass").error
    assert nb.get("notebook_launcher(nblaunch.rank, 3)") == [0, 1, 2]
    nb.fail("%%distributed 2\nrank and os.abort()")
    assert "rank 1 died" in nb.fail("%%distributed\npass").error
    nb.run("%distributed stop")
    assert nb.get("x") == 5


WAITING = "def job():\n    print('up')\n    while not os.path.exists('go'): time.sleep(0.02)  # waiting\n    return nblaunch.rank()"


def test_background_runs_side_by_side(nb):
    nb.run(WAITING)
    nb.run("first, second = nblaunch.start(job, 2), nblaunch.start(job, 1)")
    assert nb.get("first.done, notebook_launcher(lambda: 5, 1), first.results") == (False, [5], [None, None])
    nb.run("while 'up' not in first.logs(0) or 'up' not in first.logs(1): time.sleep(0.02)")
    assert "ranks 0-1:" in nb.get("first.stacks()") and "# waiting" in nb.get("first.stacks()")
    nb.run("second.stop(); Path('go').touch()")
    assert nb.get("first.wait(), second.done, second.results") == ([0, 1], True, [None])


def test_a_background_cells_names_arrive_at_wait(nb):
    nb.run("%%distributed 2 --background\nx = 5")
    nb.run("run = nblaunch.last_run()\nwhile not run.done: time.sleep(0.02)")
    assert nb.get("'x' in globals(), run.wait(), x") == (False, [None, None], 5)
