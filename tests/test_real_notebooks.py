"""Training code in the manner of PyTorch's tutorials and of Kaggle, with nothing added but the first line."""

import textwrap

import pytest

TUTORIAL_CLASSIFIER = (
    """
    import copy, torch.nn.functional as F
    from sklearn.datasets import load_digits
    from torch.utils.data import DataLoader, TensorDataset, random_split
    torch.manual_seed(0)
    device = torch.device("cpu")
    X, y = load_digits(return_X_y=True)
    full = TensorDataset(torch.tensor(X[:300]).float().view(-1, 1, 8, 8), torch.tensor(y[:300]))
    dataloaders = {name: DataLoader(part, 32, shuffle=True, num_workers=1) for name, part in zip(["train", "val"], random_split(full, [240, 60]))}
    class Net(nn.Module):
        def __init__(self):
            super(Net, self).__init__()
            self.conv, self.bn, self.fc = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 10)
        def forward(self, x): return self.fc(F.dropout(F.relu(self.bn(self.conv(x))), 0.1, self.training).flatten(1))
    model_ft = Net().to(device)
    criterion, optimizer_ft = nn.CrossEntropyLoss(), torch.optim.SGD(model_ft.parameters(), lr=0.01, momentum=0.9)
    exp_lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer_ft, 1)
    def train_model(model, criterion, optimizer, scheduler, num_epochs=2):
        import tempfile
        with tempfile.TemporaryDirectory() as folder:
            best_acc = 0.0
            for epoch in range(num_epochs):
                for phase in ["train", "val"]:
                    model.train(phase == "train"); corrects = 0
                    for inputs, labels in dataloaders[phase]:
                        optimizer.zero_grad()
                        with torch.set_grad_enabled(phase == "train"):
                            outputs = model(inputs.to(device))
                            if phase == "train": criterion(outputs, labels).backward(); optimizer.step()
                        corrects += torch.sum(outputs.argmax(1) == labels.data)
                    if phase == "train": scheduler.step()
                    elif corrects > best_acc: best_acc = corrects; torch.save(model.state_dict(), f"{folder}/best.pt")
            model.load_state_dict(torch.load(f"{folder}/best.pt"))
        return model
    """,
    "model_ft = train_model(model_ft, criterion, optimizer_ft, exp_lr_scheduler)",
    "model_ft.state_dict(), optimizer_ft.state_dict()['state'], exp_lr_scheduler.get_last_lr(), next(iter(dataloaders['val']))",
)

TUTORIAL_GAN = (
    """
    import random, matplotlib.pyplot as plt
    random.seed(9); torch.manual_seed(9)
    def weights_init(m):
        if m.__class__.__name__.find("Linear") != -1: nn.init.normal_(m.weight.data, 0.0, 0.02)
    netG = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(8, 2)).apply(weights_init)
    netD = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 8)), nn.LeakyReLU(0.2, inplace=True), nn.Linear(8, 1), nn.Sigmoid())
    optimizerD, optimizerG = (torch.optim.Adam(net.parameters(), betas=(0.5, 0.999)) for net in (netD, netG))
    ema = torch.optim.swa_utils.AveragedModel(netG, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    criterion, fixed_noise, label = nn.BCELoss(), torch.randn(4, 4), torch.empty(16)
    img_list, G_losses, iters = [], [], 0
    """,
    """
    for i, data in enumerate(torch.randn(5, 16, 2)):
        netD.zero_grad()
        criterion(netD(data).view(-1), label.fill_(1)).backward()
        fake = netG(torch.randn(16, 4))
        criterion(netD(fake.detach()).view(-1), label.fill_(0)).backward(); optimizerD.step()
        netG.zero_grad()
        errG = criterion(netD(fake).view(-1), label.fill_(1)); errG.backward(); optimizerG.step()
        ema.update_parameters(netG); G_losses.append(errG.item()); iters += 1
        with torch.no_grad(): img_list.append(netG(fixed_noise).detach().cpu())
    fig, ax = plt.subplots(); ax.plot(G_losses)
    """,
    "ema.state_dict(), netD.eval()(fake).detach(), img_list, G_losses, iters, label, ax.lines[0].get_ydata(), len(plt.get_fignums())",
)

TUTORIAL_DQN = (
    """
    import math, random
    from collections import deque, namedtuple
    from itertools import count
    random.seed(0); torch.manual_seed(0)
    Transition = namedtuple("Transition", ("state", "action", "reward"))
    class ReplayMemory(object):
        def __init__(self, capacity): self.memory = deque([], maxlen=capacity)
        def push(self, *args): self.memory.append(Transition(*args))
        def __len__(self): return len(self.memory)
    class Env:
        def __init__(self): self.np_random, self.cell = np.random.default_rng(1), nn.GRU(2, 2)
        def step(self): return self.cell(torch.tensor(self.np_random.normal(size=(1, 2))).float())[0].detach()
    env, memory, steps_done = Env(), ReplayMemory(10), 0
    policy_net, target_net = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(policy_net.parameters(), amsgrad=True)
    def select_action(state):
        global steps_done
        steps_done += 1
        return policy_net(state).argmax().item() if random.random() > math.exp(-steps_done / 9) else random.randrange(2)
    def optimize_model():
        batch = Transition(*zip(*random.sample(memory.memory, min(4, len(memory)))))
        optimizer.zero_grad(); nn.SmoothL1Loss()(policy_net(torch.cat(batch.state))[:, 0], torch.tensor(batch.reward)).backward(); optimizer.step()
    """,
    """
    for t in count():
        state = env.step()
        memory.push(state, select_action(state), 1.0); optimize_model()
        target_state, policy_state = target_net.state_dict(), policy_net.state_dict()
        for key in policy_state: target_state[key] = policy_state[key] * 0.1 + target_state[key] * 0.9
        target_net.load_state_dict(target_state)
        if t == 20: break
    """,
    "target_net.state_dict(), list(memory.memory), steps_done, env.step(), select_action(state), type(memory.memory[0]) is Transition",
)

KAGGLE_TABULAR = (
    """
    import gc, logging, random, warnings, pandas as pd
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import StandardScaler
    from tqdm.auto import tqdm
    warnings.filterwarnings("ignore"); tqdm.pandas()
    class CFG:
        seed, n_fold, trn_fold, apex, model = 42, 2, [0, 1], False, "MLP"
    def get_logger():
        logger = logging.getLogger(__name__); logger.setLevel(logging.INFO)
        logger.handlers = [logging.StreamHandler(), logging.FileHandler("train.log")]
        return logger
    def seed_everything(seed):
        random.seed(seed); os.environ["PYTHONHASHSEED"] = str(seed); np.random.seed(seed); torch.manual_seed(seed)
    LOGGER = get_logger(); seed_everything(CFG.seed)
    train = pd.DataFrame(np.random.rand(40, 3), columns=["a", "b", "target"]).assign(text=lambda d: d.a.astype(str))
    for n, (_, index) in enumerate(KFold(CFG.n_fold).split(train)): train.loc[index, "fold"] = n
    class MLP(nn.Linear): pass
    class AverageMeter:
        sum = 0
        def update(self, value): self.sum += value
    scalers, oof_df = {}, pd.DataFrame()
    def train_loop(folds, fold):
        fit, valid = folds.query("fold != @fold"), folds[folds.fold == fold].reset_index(drop=True)
        scalers[fold] = StandardScaler().fit(fit[["a", "b"]])
        model, losses, scaler = globals()[CFG.model](2, 1), AverageMeter(), torch.amp.GradScaler(enabled=CFG.apex)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in tqdm(range(3)):
            loss = (model(torch.tensor(scalers[fold].transform(fit[["a", "b"]])).float())[:, 0] - torch.tensor(fit.target.values)).square().mean()
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); losses.update(loss.item())
        valid["pred"] = model(torch.tensor(valid[["a", "b"]].values).float()).detach().numpy()
        LOGGER.info(f"fold {fold}: {losses.sum:.3f}"); gc.collect()
        return valid
    """,
    """
    if __name__ == "__main__":
        train["length"] = train.text.progress_apply(len)
        for fold in CFG.trn_fold: oof_df = pd.concat([oof_df, train_loop(train, fold)])
        CFG.score = float(oof_df.pred.mean())
    """,
    "oof_df.pred.tolist(), train.length.tolist(), CFG.score, scalers[1].mean_",
)

KAGGLE_TEXT = (
    """
    import argparse, collections, re, transformers
    from torch.utils.data import DataLoader, Dataset
    torch.manual_seed(0)
    args = argparse.Namespace(lr=1e-3, epochs=2, device="cpu")
    texts = ["a good film", "a bad film", "good good", "bad"]
    vocab = collections.defaultdict(lambda: len(vocab), pad=0)
    WORD = re.compile(r"\\w+")
    class Reviews(Dataset):
        def __init__(self, texts): self.texts, self.cache = texts, {}
        def __len__(self): return len(self.texts)
        def __getitem__(self, i): return self.cache.setdefault(i, torch.tensor([vocab[w] for w in WORD.findall(self.texts[i])])), i % 2
    loader = DataLoader(Reviews(texts), 2, True, collate_fn=lambda b: (nn.utils.rnn.pad_sequence([x for x, _ in b], True), torch.tensor([y for _, y in b])))
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    model = transformers.BertForSequenceClassification(config)
    groups = [{"params": [p for n, p in model.named_parameters() if ("bias" in n) == flag], "weight_decay": 0.1 * flag} for flag in (0, 1)]
    optimizer = torch.optim.AdamW(groups, lr=args.lr)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 8)
    activations = {}
    model.bert.pooler.register_forward_hook(lambda module, inputs, output: activations.update(pooled=output.detach()))
    history = collections.defaultdict(list)
    """,
    """
    model.gradient_checkpointing_enable()
    for epoch in range(args.epochs):
        for ids, labels in loader:
            out = model(ids.to(args.device), labels=labels)
            out.loss.backward(); optimizer.step(); scheduler.step(); optimizer.zero_grad()
            history["loss"].append(out.loss.item())
    model.config.finished = args.done = 1
    """,
    "model.state_dict(), dict(history), dict(vocab), dict(activations), out.logits.detach(), config.finished, args.done, model(ids).logits.detach(), scheduler.get_last_lr()",
)


@pytest.mark.parametrize(
    "name", ["TUTORIAL_CLASSIFIER", "TUTORIAL_GAN", "TUTORIAL_DQN", "KAGGLE_TABULAR", "KAGGLE_TEXT"]
)
def test_one_added_line_changes_nothing(nb, name):
    setup, cell, outcome = map(textwrap.dedent, globals()[name])
    for code in (setup, cell, f"plain = {outcome}", setup):
        nb.run(code)
    shown = nb.run(f"%%distributed 1 --cpu\n{cell}").text
    nb.run(f"torch.testing.assert_close(({outcome}), plain)")
    assert "nblaunch:" not in shown, shown
