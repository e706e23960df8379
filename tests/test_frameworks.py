"""Each rank pulls a weight towards its own target, so only averaged gradients end at the mean of the targets."""

import pytest


def test_accelerate(nb):
    nb.run("from accelerate import Accelerator\nmodel = nn.Linear(1, 1, bias=False)")
    nb.run("""
        %%distributed 2 --cpu
        accelerator = Accelerator()
        net, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.25), torch.utils.data.DataLoader(range(60)))
        for _ in loader:
            optimizer.zero_grad()
            accelerator.backward((net(torch.ones(1)) - 2 - 2 * accelerator.process_index).square().sum())
            optimizer.step()
    """)
    assert nb.get("round(model.weight.item(), 3), net is model, type(optimizer).__name__") == (3, True, "SGD")


LIGHTNING = """
import lightning as L
class Fit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))
    def forward(self, rank): return (self.w - 2 - 2 * rank).square().sum()
    def training_step(self, batch): return self(self.global_rank)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.25)
model = Fit()
"""


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_lightning_trainer(nb, method):
    nb.run(LIGHTNING)
    cell = nb.run(f"""
        %%distributed 2 --cpu --start-method {method} --gather is_first
        trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_checkpointing=False)
        is_first = L.pytorch.utilities.rank_zero_only(lambda: True)()
        trainer.fit(model, torch.utils.data.DataLoader(range(60)))
    """)
    assert nb.get("round(model.w.item(), 3), trainer.global_step, trainer.model is model, is_first") == (
        3,
        30,
        True,
        [True, None],
    )
    assert 1 <= cell.text.count("30/30") <= 2


def test_replicas_that_differ_only_in_their_buffers_are_not_named(nb):
    nb.run("model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)); model.seen = []")
    step = "net(torch.rand(4, 1) + rank).square().sum().backward(); torch.optim.SGD(net.parameters()).step()"
    nb.run(f"def train(rank, wrap):\n    net = wrap(model)\n    {step}")
    assert "differ" not in nb.run("%%distributed 2 --cpu\ntrain(rank, nn.parallel.DistributedDataParallel)").text
    assert "differ in `model`" in nb.run("%%distributed 2 --cpu\ntrain(rank, lambda model: model)").text
    cell = "%%distributed 2 --cpu\ntrain(rank, nn.parallel.DistributedDataParallel); model.seen.append(rank)"
    assert "differ in `model`" in nb.run(cell).text


def test_lightnings_bar_is_live(nb):
    nb.run(
        LIGHTNING
        + """
class Wait(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        while trainer.global_step > 20 and not os.path.exists("go"): time.sleep(0.02)
        time.sleep(0.02)
"""
    )
    cell = nb.start("""
        %%distributed 1 --cpu
        L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, callbacks=[Wait()]).fit(model, torch.utils.data.DataLoader(range(30)))
    """)
    cell.until(lambda: "nbl-bar" in cell.widgets.rpartition("</style>")[2] and "/30" in cell.widgets, 60)
    (nb.folder / "go").touch()
    assert 1 <= cell.finish().text.count("/30") <= 2


def test_fabric(nb):
    nb.run(LIGHTNING)
    nb.run("""
        %%distributed 2 --cpu
        fabric = L.Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        net, optimizer = fabric.setup(model, model.configure_optimizers())
        for _ in range(30):
            optimizer.zero_grad(); fabric.backward(net(fabric.global_rank)); optimizer.step()
    """)
    assert nb.get("round(model.w.item(), 3), net is model") == (3, True)


def test_transformers_trainer_averages_gradients(nb):
    nb.run("""
        from transformers import Trainer, TrainingArguments
        class Pull(nn.Linear):
            def forward(self, x): return {"loss": (self.bias - 2 - 2 * nblaunch.rank()).square().sum()}
    """)
    cell = nb.run("""
        %%distributed 2 --cpu
        options = dict(optim="sgd", learning_rate=0.25, lr_scheduler_type="constant", max_grad_norm=0, report_to=[], ddp_find_unused_parameters=True)
        trainer = Trainer(Pull(1, 1), TrainingArguments("out", num_train_epochs=1, per_device_train_batch_size=1, **options), train_dataset=[{"x": 0}] * 60)
        trainer.train();
    """)
    assert nb.get("round(trainer.model.bias.item(), 3), trainer.state.global_step") == (3, 30)
    assert cell.text.count("30/30") <= 2 and "couldn't come back" in nb.fail("trainer.train()").error


@pytest.mark.parametrize(
    "made",
    [
        "__import__('accelerate').Accelerator(cpu=True)",
        "__import__('transformers').TrainingArguments('out', report_to=[])",
        "[__import__('lightning').Trainer(logger=False)]",
        "__import__('lightning').Fabric()",
    ],
)
def test_what_was_set_up_for_one_process_is_refused(nb, made):
    nb.run(f"frozen = {made}")
    error = nb.fail("%%distributed 2\nfrozen").error
    assert "`frozen" in error and "train alone" in error


def test_fine_tuning_a_pretrained_model(nb):
    nb.run("""
        import datasets
        from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding
        name = "sentence-transformers/all-MiniLM-L6-v2"
        torch.manual_seed(0)
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
        words = ["awful", "great", "boring", "lovely", "terrible", "superb", "dull", "wonderful"]
        rows = datasets.Dataset.from_list([{"text": f"The {noun} was {word}.", "label": i % 2} for noun in ("film", "meal", "book", "trip") for i, word in enumerate(words)])
        rows = rows.map(lambda row: tokenizer(row["text"]), remove_columns="text")
        loader = torch.utils.data.DataLoader(rows, 8, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer))
    """)
    cell = nb.run("""
        %%distributed 2 --cpu --divide
        net, batches = nblaunch.prepare(model.train(), loader)
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
        for batch in (batch for epoch in range(4) for batch in batches):
            optimizer.zero_grad(); net(**batch).loss.backward(); optimizer.step()
    """)
    nb.run(
        "unseen = tokenizer(['The show was horrible.', 'The show was fantastic.'], return_tensors='pt', padding=True)"
    )
    assert nb.get("model.eval()(**unseen).logits.argmax(1).tolist()") == [0, 1] and "nblaunch:" not in cell.text
