"""Training cells of well-known kinds, at toy size, with only the first line added."""

import re
import textwrap

import pytest

START = """
import copy, math, random, shutil, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.set_default_dtype(torch.float64); torch.manual_seed(0); np.random.seed(0); random.seed(0)
shutil.rmtree("o", ignore_errors=True); os.mkdir("o")
"""
# The cells before, the training cell, what it leaves, and the classes that are divided.
NOTEBOOKS = {
    "a DCGAN": (
        """
        def up(a, b, *sizes): return [nn.ConvTranspose2d(a, b, *sizes, bias=False), nn.BatchNorm2d(b), nn.ReLU(True)]
        class Generator(nn.Module):
            def __init__(self):
                super().__init__()
                self.main = nn.Sequential(*up(6, 8, 4), *up(8, 4, 4, 2, 1), nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Tanh())
            def forward(self, z): return self.main(z)
        class Discriminator(nn.Module):
            def __init__(self):
                super().__init__()
                layers = nn.Conv2d(1, 4, 4, 2, 1), nn.LeakyReLU(0.2, True), nn.Conv2d(4, 8, 4, 2, 1), nn.BatchNorm2d(8)
                self.main = nn.Sequential(*layers, nn.LeakyReLU(0.2, True), nn.Conv2d(8, 1, 4), nn.Sigmoid())
            def forward(self, x): return self.main(x).view(-1, 1).squeeze(1)
        G, D, bce, fixed = Generator(), Discriminator(), nn.BCELoss(), torch.randn(6, 6, 1, 1)
        loader = DataLoader(TensorDataset(torch.rand(27, 1, 16, 16)), 8, shuffle=True)
        for_G, for_D = (torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999)) for each in (G, D))
        """,
        """
        samples = []
        for epoch in range(2):
            for (real,) in loader:
                D.zero_grad()
                label = torch.ones(len(real))
                on_real = bce(D(real), label); on_real.backward()
                fake = G(torch.randn(len(real), 6, 1, 1))
                on_fake = bce(D(fake.detach()), label.fill_(0)); on_fake.backward()
                for_D.step(); G.zero_grad()
                fooled = bce(D(fake), label.fill_(1)); fooled.backward(); for_G.step()
                print(f">> {(on_real + on_fake).item():.5f} {fooled.item():.5f}")
            with torch.no_grad(): samples.append(G(fixed))
            torch.save(G.state_dict(), f"o/G{epoch}.pt")
        """,
        "[G.state_dict(), D.state_dict(), samples, torch.load('o/G0.pt')]",
        ["Discriminator", "Generator"],
    ),
    "transfer learning with a ResNet": (
        """
        import transformers
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3))
        model.requires_grad_(False).classifier.requires_grad_(True)
        data = {phase: DataLoader(TensorDataset(torch.randn(n, 3, 48, 48), torch.randint(3, (n,))), 7, shuffle=True) for phase, n in (("train", 20), ("val", 9))}
        def train_model(model, optimizer, scheduler, epochs):
            best = -1
            for epoch in range(epochs):
                for phase, loader in data.items():
                    model.train(phase == "train")
                    total = right = 0
                    for x, y in loader:
                        optimizer.zero_grad()
                        with torch.set_grad_enabled(phase == "train"):
                            out = model(x).logits; loss = F.cross_entropy(out, y)
                            if phase == "train": loss.backward(); optimizer.step()
                        total += loss.item() * len(x); right += torch.sum(out.argmax(1) == y.data)
                    print(f">> {phase} {total / len(loader.dataset):.5f} {right}")
                if right > best: best = right; torch.save(model.state_dict(), "o/best.pt")
                scheduler.step(); model.requires_grad_(True)
            model.load_state_dict(torch.load("o/best.pt"))
            return model
        """,
        """
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
        model = train_model(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), 3)
        """,
        "model.state_dict()",
        ["ResNetForImageClassification"],
    ),
    "a U-Net with a Dice loss": (
        """
        def double(a, b): return nn.Sequential(*(each for n in (a, b) for each in (nn.Conv2d(n, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True))))
        class UNet(nn.Module):
            def __init__(self):
                super().__init__()
                self.top, self.low, self.up, self.out = double(1, 4), double(4, 8), double(12, 4), nn.Conv2d(4, 1, 1)
            def forward(self, x):
                skip = self.top(x)
                low = F.interpolate(self.low(F.max_pool2d(skip, 2)), scale_factor=2, mode="bilinear", align_corners=True)
                low = F.pad(low, [0, skip.size(3) - low.size(3), 0, skip.size(2) - low.size(2)])
                return self.out(self.up(torch.cat([skip, low], 1)))
        model, images = UNet().to(memory_format=torch.channels_last), torch.rand(15, 1, 13, 13)
        loader = DataLoader(TensorDataset(images, (images > 0.6).double()), 6, shuffle=True)
        """,
        """
        optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-4, momentum=0.9)
        plateau, scaler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), torch.amp.GradScaler("cpu")
        for epoch in range(2):
            for x, mask in loader:
                out = model(x)
                loss = F.binary_cross_entropy_with_logits(out, mask) + 1 - 2 * (out.sigmoid() * mask).sum() / (out.sigmoid() + mask).sum()
                optimizer.zero_grad(); loss.backward(); nn.utils.clip_grad_norm_(model.parameters(), 1); optimizer.step()
                plateau.step(loss.item()); print(f">> {loss.item():.5f}")
        """,
        "model.state_dict()",
        ["UNet"],
    ),
    "a word model with a carried state": (
        """
        class Words(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.rnn, self.decode = nn.Embedding(11, 6), nn.LSTM(6, 6, 2), nn.Linear(6, 11)
                self.decode.weight = self.embed.weight
            def forward(self, tokens, state):
                out, state = self.rnn(self.embed(tokens), state)
                return F.log_softmax(self.decode(out), -1), state
        model, text = Words(), torch.randint(11, (24, 7))
        """,
        """
        state = torch.zeros(2, 7, 6), torch.zeros(2, 7, 6)
        for start in range(0, 23, 5):
            x, y = text[:-1][start : start + 5], text[start + 1 : start + 6]
            model.zero_grad()
            out, state = model(x, tuple(each.detach() for each in state))
            loss = F.nll_loss(out.view(-1, 11), y.reshape(-1)); loss.backward()
            for weight in model.parameters(): weight.data.add_(weight.grad, alpha=-2)
            print(f">> {math.exp(loss.item()):.4f}")
        """,
        "[model.state_dict(), state[0].detach()]",
        ["Words"],
    ),
    "LoRA with a Trainer": (
        """
        import peft, transformers
        config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False, bos_token_id=0, eos_token_id=0)
        model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
        rows = [torch.randint(1, 30, (random.randint(3, 9),)) for _ in range(22)]
        def collate(batch):
            ids = nn.utils.rnn.pad_sequence(batch, batch_first=True)
            return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
        options = transformers.TrainingArguments(
            "o", num_train_epochs=1, per_device_train_batch_size=4, gradient_accumulation_steps=2, optim="sgd", learning_rate=0.5,
            gradient_checkpointing=True, remove_unused_columns=False, report_to=[], use_cpu=True,
        )
        trainer = transformers.Trainer(model, options, collate, rows, rows)
        """,
        """
        print(f">> {trainer.train().training_loss:.4f} {trainer.evaluate()['eval_loss']:.4f}")
        """,
        "[model.state_dict(), trainer.state.global_step, len(os.listdir('o'))]",
        ["PeftModelForCausalLM"],
    ),
    "a character GPT": (
        """
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv = nn.Linear(8, 24, bias=False); self.register_buffer("causal", torch.ones(6, 6).tril())
            def forward(self, x):
                q, k, v = self.qkv(x).chunk(3, -1); T = x.shape[1]
                return (q @ k.transpose(-2, -1) / 8**0.5).masked_fill(self.causal[:T, :T] == 0, float("-inf")).softmax(-1) @ v
        class GPT(nn.Module):
            def __init__(self):
                super().__init__()
                self.tokens, self.places, self.norm, self.attend, self.head = nn.Embedding(9, 8), nn.Embedding(6, 8), nn.LayerNorm(8), Attention(), nn.Linear(8, 9)
            def forward(self, ids, targets=None):
                x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=device))
                logits = self.head(x + self.attend(self.norm(x))).flatten(0, 1)
                return logits, None if targets is None else F.cross_entropy(logits, targets.view(-1))
        def batch():
            starts = torch.randint(len(text) - 6, (6,))
            return [torch.stack([text[i + shift : i + shift + 6] for i in starts]) for shift in (0, 1)]
        device, text, model = "cpu", torch.randint(9, (99,)), GPT()
        """,
        """
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for step in range(6):
            if step % 3 == 0:
                with torch.no_grad(): print(f">> {sum(model.eval()(*batch())[1].item() for _ in range(2)):.5f}")
            _, loss = model.train()(*batch())
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        written = torch.zeros(1, 1, dtype=torch.long)
        for _ in range(9): written = torch.cat([written, torch.multinomial(model(written[:, -6:])[0][-1:].softmax(-1), 1)], 1)
        print(">>", written.tolist())
        """,
        "model.state_dict()",
        ["GPT"],
    ),
    "a diffusion model with an average of its weights": (
        """
        class Denoiser(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.time, self.norm, self.last = nn.Conv2d(1, 4, 3, padding=1), nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.Conv2d(4, 1, 3, padding=1)
            def forward(self, x, t):
                angles = t[:, None] * torch.tensor([1, 0.1])
                return self.last(F.silu(self.norm(self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None])))
        model, kept = Denoiser(), (1 - torch.linspace(0.01, 0.3, 5)).cumprod(0).view(-1, 1, 1, 1)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
        loader = DataLoader(torch.rand(20, 1, 6, 6), 8, shuffle=True)
        """,
        """
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, eps=1e-4)
        for images in [*loader, *loader]:
            t, noise = torch.randint(5, (len(images),)), torch.randn_like(images)
            loss = F.smooth_l1_loss(model(kept[t].sqrt() * images + (1 - kept[t]).sqrt() * noise, t), noise)
            optimizer.zero_grad(); loss.backward(); optimizer.step(); average.update_parameters(model)
            print(f">> {loss.item():.5f}")
        x = torch.randn(4, 1, 6, 6)
        with torch.no_grad():
            for step in reversed(range(5)): x = x - 0.3 * average(x, torch.full((4,), step)) + 0.1 * torch.randn_like(x)
        np.save("o/samples.npy", x.numpy())
        """,
        "[model.state_dict(), average.state_dict(), np.load('o/samples.npy')]",
        ["Denoiser", "AveragedModel"],
    ),
    "deep Q-learning": (
        """
        import collections
        def network(): return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        policy, target, memory = network(), network(), collections.deque(maxlen=50)
        optimizer = torch.optim.AdamW(policy.parameters(), 1e-2, amsgrad=True)
        """,
        """
        state = torch.randn(1, 4)
        for step in range(40):
            with torch.no_grad(): action = policy(state).argmax(1) if random.random() > 0.3 else torch.randint(2, (1,))
            after = state.roll(1) + action - 0.5
            memory.append((state, action, after, after.abs().sum(1) < 4)); state = after if memory[-1][3] else torch.randn(1, 4)
            if len(memory) < 12: continue
            states, actions, afters, alive = map(torch.cat, zip(*random.sample(memory, 12)))
            future = torch.zeros(12)
            with torch.no_grad(): future[alive] = target(afters[alive]).max(1).values
            loss = F.smooth_l1_loss(policy(states).gather(1, actions[:, None])[:, 0], 1 + 0.9 * future)
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            target.load_state_dict({name: 0.1 * each + 0.9 * target.state_dict()[name] for name, each in policy.state_dict().items()})
        print(f">> {loss.item():.5f}")
        """,
        "[policy.state_dict(), target.state_dict()]",
        ["Sequential"],
    ),
    "a Lightning trainer from an earlier cell": (
        """
        import lightning as L
        class Autoencoder(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 6))
            def forward(self, x): return self.net(x)
            def training_step(self, x):
                self.log("loss", loss := F.mse_loss(self(x), x))
                return loss
            def validation_step(self, x): self.log("valid", F.mse_loss(self(x), x))
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        model, loader = Autoencoder(), DataLoader(torch.randn(30, 6), 8)
        trainer = L.Trainer(accelerator="cpu", max_epochs=2, default_root_dir="o", precision="64-true", enable_model_summary=False)
        """,
        """
        trainer.fit(model, loader, loader)
        """,
        "[model.state_dict(), trainer.global_step, trainer.validate(model, loader)]",
        ["Autoencoder"],
    ),
}


def printed(cell):
    return re.findall(">>.*", cell.text)


@pytest.fixture
def nb(nb):
    yield nb
    nb.run("torch.set_default_dtype(torch.float32)")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_same_as_the_plain_cell(nb, name):
    setup, cell, result, divided = NOTEBOOKS[name]
    setup, cell = START + textwrap.dedent(setup), textwrap.dedent(cell).strip("\n")
    nb.run(setup)
    plain = nb.run(cell)
    nb.run(f"expected = copy.deepcopy({result})\n{setup}")
    launched = nb.run(f"%%distributed 2 --cpu --divide\n{cell}")
    assert printed(launched) == printed(plain) and "nblaunch:" not in launched.text
    assert nb.get("nblaunch.last_run().divided")[: len(divided)] == divided
    nb.run(f"torch.testing.assert_close({result}, expected, rtol=1e-6, atol=1e-6)")
