"""An unmodified training cell, beside one device and hand-written DDP. One core stands for one device.

The `resnet` and `efficientnet` rows need timm.
"""

import functools

from benchmarks.kernels import kernel

ONE_CORE = "os.environ['OMP_NUM_THREADS'] = '1'; torch.set_num_threads(1)"
MODELS = """
import statistics, torch.nn.functional as F, transformers
def unit(a, b): return [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()]
def classify(net, x, y): return F.cross_entropy(net(x), y)
def predict_next(net, ids): return net(input_ids=ids, labels=ids).loss

def timm_model(name):
    import timm
    return timm.create_model(name, num_classes=10), (torch.randn(32, 3, 128, 128), torch.randint(10, (32,))), classify
def resnet(): return timm_model("resnet18")
def efficientnet(): return timm_model("efficientnet_b0")

class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = (3, 16), (16, 32), (32, 64), (96, 32), (48, 16)
        self.stages, self.out = nn.ModuleList(nn.Sequential(*unit(a, b), *unit(b, b)) for a, b in pairs), nn.Conv2d(16, 2, 1)
    def forward(self, x):
        skips = []
        for stage in self.stages[:2]:
            skips.append(stage(x)); x = F.max_pool2d(skips[-1], 2)
        x = self.stages[2](x)
        for stage in self.stages[3:]:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.out(x)
def unet(): return UNet(), (torch.randn(16, 3, 96, 96), torch.randint(2, (16, 96, 96))), classify

def lora():
    import peft
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).train(), (torch.randint(50_000, (8, 64)),), predict_next

def evaluation():
    config = transformers.BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
    net = transformers.BertForSequenceClassification(config).eval()
    return net, (torch.randint(30_000, (64, 128)),), torch.no_grad()(lambda net, ids: net(ids).logits.sum())

def small(): return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4)), (torch.randn(32, 32), torch.randint(4, (32,))), classify

def median_step(net, batch, loss_of):
    optimizer, times = torch.optim.AdamW([each for each in net.parameters() if each.requires_grad]), []
    for _ in range(2000 if sum(each.numel() for each in net.parameters()) < 10**4 else 7):
        started_at = time.perf_counter()
        if (loss := loss_of(net, *batch)).requires_grad:
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        times.append(time.perf_counter() - started_at)
    return statistics.median(times[2:])
"""
CELLS = {
    "one device": "seconds = median_step(*MODEL())",
    "DDP": "%%distributed 2 --out seconds\nnet, batch, loss_of = MODEL()\n"
    "seconds = median_step(nn.parallel.DistributedDataParallel(net), [each.chunk(2)[rank] for each in batch], loss_of)",
    "unmodified": "%%distributed 2\nseconds = median_step(*MODEL())",
}


def compare(model):
    with kernel(ONE_CORE, MODELS) as notebook:
        times = {}
        for name, cell in CELLS.items():
            notebook.run(cell.replace("MODEL", model))
            times[name] = notebook.get("seconds")
        listed = ", ".join(f"{name} {each * 1000:.4g} ms" for name, each in times.items())
        yield f"{listed}; divided: {notebook.get('nblaunch.last_run().divided')}"


BENCHMARKS = {
    name: functools.partial(compare, name) for name in ("resnet", "efficientnet", "unet", "lora", "evaluation", "small")
}
