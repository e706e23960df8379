"""Libraries' objects work after a launch as they did before it, and their settings reach the ranks."""

import pytest


def test_an_hdf5_dataset_that_opens_its_file_on_first_use(nb):
    nb.run("""
        import h5py
        with h5py.File("rows.h5", "w") as file: file["x"] = [1, 2, 3]
        class Rows(torch.utils.data.Dataset):
            def __init__(self): self.file = self.x = None
            def __getitem__(self, i):
                if self.file is None:
                    self.file = h5py.File("rows.h5"); self.x = self.file["x"]
                return int(self.x[i])
        rows = Rows()
    """)
    nb.run("%%distributed 2\nfirst = rows[0]")
    nb.run("%%distributed 2\nsecond = rows[1]")
    assert nb.get("first, second, rows[2]") == (1, 2, 3)


def test_a_lightgbm_dataset(nb):
    nb.run("""
        import gc, lightgbm
        X = np.random.default_rng(0).random((100, 3))
        data, options = lightgbm.Dataset(X, X[:, 0]), {"verbose": -1, "num_threads": 1}
    """)
    text = nb.run(
        "%%distributed 2\nbooster = lightgbm.train(options, data, 3)\nmade = lightgbm.Dataset(X).construct()"
    ).text
    text += nb.run(
        "del made; gc.collect()\n_ = nblaunch.run_folds(lambda k: lightgbm.train(options, data, 1).num_trees(), 2)"
    ).text
    assert nb.get("bool((lightgbm.train(options, data, 3).predict(X) == booster.predict(X)).all())")
    assert "Traceback" not in text and "Exception ignored" not in text


def test_an_optuna_study(nb):
    nb.run("""
        import optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        def search(k=0): study.optimize(lambda trial: trial.suggest_float("x", 0, 1) + k, 2)
    """)
    assert "`study`" in nb.run("nblaunch.run_folds(search, 2);").text
    assert nb.get("len(study.trials), [len(each.trials) for each in nblaunch.last_run().changed['study']]") == (
        0,
        [2, 2],
    )
    assert "`study`" in nb.run("notebook_launcher(search, 1);").text
    nb.run("%%distributed 1\nsearch()")
    nb.run("search()")
    assert nb.get("len({trial.value for trial in study.trials})") == 4


TRAINER = """
import transformers
config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
model, ids = transformers.BertForSequenceClassification(config), torch.tensor([[1, 2]])
def train():
    options = transformers.TrainingArguments("out", max_steps=2, bf16=True, use_cpu=True, report_to=[], save_strategy="no")
    transformers.Trainer(model, options, train_dataset=[{"input_ids": [1, 2], "labels": 1}] * 32).train()
"""


def test_a_model_that_a_trainer_ran_in_bf16(new_notebook):
    nb = new_notebook()
    nb.run(TRAINER + "weights = [model.classifier.bias.sum().item(), model.classifier.bias[0].item()]")
    for cell in ("%%distributed 2\ntrain()", "train()", "%%distributed 2\ntrain()"):
        assert "ouldn't" not in nb.run(cell).text
        nb.run("weights.append(model.classifier.bias[0].item()); assert model(ids).logits.dtype == torch.float32")
    assert nb.get("len(set(weights[1:]))") == 4


def test_a_gradient_scaler_that_was_cut_short(nb):
    nb.run("""
        model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", growth_interval=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def step(): optimizer.zero_grad(); scaler.scale(model(torch.ones(1)).sum()).backward(); scaler.step(optimizer)
    """)
    nb.fail("%%distributed 2\nstep(); scaler.update(); step(); 1 / 0")
    nb.run("step(); scaler.update()")
    assert nb.get("scaler.get_scale()") == 4 * 2**16


@pytest.mark.parametrize("flags", ["", "--keep"])
def test_a_tensor_parallel_model_comes_back_plain(nb, flags):
    nb.run("""
        import copy
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4)), torch.rand(3, 4)
        def train(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
            model(x).square().sum().backward(); optimizer.step()
            return optimizer
        train(plain := copy.deepcopy(model));
    """)
    cell = nb.run(f"""
        %%distributed 2 {flags}
        parallelize_module(model, dist.init_device_mesh("cpu", (2,)), {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
        optimizer = train(model)
    """)
    nb.run("torch.testing.assert_close(model(x), plain(x)); model(x).sum().backward(); optimizer.step()")
    nb.run("%distributed stop --discard")
    assert "nblaunch:" not in cell.text


def test_a_dataset_that_was_mapped_without_caching(new_notebook):
    nb = new_notebook()
    nb.run("""
        import datasets
        datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("rows")
        rows = datasets.load_from_disk("rows"); datasets.disable_caching()
    """)
    nb.run("%%distributed 2\ndoubled = rows.map(lambda row: {'x': 2 * row['x']}).filter(lambda row: row['x'] > 2)")
    nb.run("%%distributed 2\nseen = list(doubled['x'])")
    assert nb.get("seen, list(doubled.map(lambda row: row)['x'])") == ([4], [4])


def test_jax_keras_and_omegaconf(new_notebook):
    nb = new_notebook(KERAS_BACKEND="torch", JAX_PLATFORMS="cpu")
    nb.run("""
        import jax, keras, omegaconf
        jax.config.update("jax_enable_x64", True)
        omegaconf.OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
        @keras.saving.register_keras_serializable()
        class Twice(keras.layers.Layer):
            def call(self, x): return 2 * x
        x, config = jax.numpy.ones(1), omegaconf.OmegaConf.create({"n": "${twice:2}"})
        model = keras.Sequential([keras.Input((1,)), Twice(), keras.layers.Dense(1, kernel_initializer="ones")])
    """)
    nb.run("""
        %%distributed 2
        y, z, n, out = x / 3, jax.numpy.zeros(1), config.n, model(np.ones((1, 1))).item()
        model.set_weights([np.full((1, 1), 5), np.zeros(1)])
    """)
    assert nb.get("str(y.dtype), str(z.dtype), n, out, model(np.ones((1, 1))).item()") == (
        "float64",
        "float64",
        4,
        2,
        10,
    )


def test_loguru(new_notebook):
    nb = new_notebook()
    nb.run("""
        from loguru import logger
        logger.remove(); logger.add(sys.stdout, format="<<{message}>>", level="INFO")
        logger.add("log", format="{message}", enqueue=True); logger.info("before"); logger.complete()
    """)
    text = nb.run("%%distributed 2\nlogger.debug('quiet'); logger.bind(a=1).info(f'rank {rank}')").text
    nb.run("logger.info('after'); logger.remove()")
    assert "<<rank 1>>" in text and "quiet" not in text
    assert sorted((nb.folder / "log").read_text().splitlines()) == [
        "after",
        "before",
        "quiet",
        "quiet",
        "rank 0",
        "rank 1",
    ]


def test_names_inside_sql(nb):
    nb.run(
        "import duckdb, pandas as pd\nsales, tax = pd.DataFrame({'x': [1, 2]}), pd.DataFrame({'t': [10]}); query = 'SELECT t FROM tax'"
    )
    nb.run("%%distributed 2\nseen = duckdb.sql('select sum(x) from sales').fetchall() + duckdb.sql(query).fetchall()")
    assert nb.get("seen") == [(3,), (10,)]


def test_cython(nb):
    nb.run("%load_ext Cython")
    nb.run("%%cython\ndef twice(int x): return 2 * x\ncdef class Box:\n    cdef public int n")
    nb.run("box = Box()")
    nb.run("%%distributed 2\nbox.n = twice(4)")
    assert nb.get("box.n") == 8


def test_merely_using_an_object_is_no_change_to_it(nb):
    nb.run("""
        import datasets, pandas as pd, scipy.sparse, tokenizers, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))
        tokenizer, rows = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?"), datasets.Dataset.from_dict({"x": [1]})
        df = pd.DataFrame({"x": [1., 2.], "s": ["a", "b"], "c": pd.Categorical([1, 2]), "d": pd.date_range("2020", periods=2)})
        df["n"], sparse, chance = pd.array([1, None]), scipy.sparse.eye(2, format="csr"), np.random.default_rng(0)
        bert = transformers.BertModel(transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
        def use(_=0):
            bert.eval()(tokenizer(["a"], padding=True, truncation=True, max_length=4, return_tensors="pt").input_ids)[0].sum().backward()
            df.groupby("c").x.mean(), df.loc[1], df.values, df.describe(), df.d.dt.year, df.sort_values("s"), repr(df)
            rows.with_format("torch")[0], sparse @ sparse, chance.random()
    """)
    assert (
        "nblaunch:"
        not in nb.run("notebook_launcher(use, 2, mode='each'); nblaunch.run_folds(use, 2, resume='cv');").text
    )
    assert "Reused" in nb.run("nblaunch.run_folds(use, 2, resume='cv');").text
    assert "`tokenizer`" in nb.run("notebook_launcher(lambda: tokenizer.add_tokens('b'), 1);").text
