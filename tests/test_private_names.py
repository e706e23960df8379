"""Each private name of another package that nblaunch uses: it is listed here, used in one file, and still exists."""

import ast
import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import pytest

import nblaunch

ROOT = Path(nblaunch.__file__).parent
PRIVATE = {
    "IPython.extensions.autoreload": "_reloader",
    "abc:ABC": "_abc_impl",
    "accelerate.state:AcceleratorState": "_reset_state _shared_state",
    "atexit": "_clear _run_exitfuncs",
    "functools": "_lru_cache_wrapper",
    "lightning.fabric.connector": "_IS_INTERACTIVE",
    "lightning.fabric.wrappers": "_FabricModule",
    "multiprocessing.connection": "_ConnectionBase",
    "numpy.random.mtrand": "_rand",
    "os:environ": "_data",
    "pandas._config.config": "_config _global_config _deprecated_options _registered_options",
    "accelerate.accelerator": "_is_accelerate_prepared _original_forward",
    "loguru._file_sink": "_file_path _kwargs _path",
    "loguru._handler": "_enqueue _sink",
    "numpy.ma.core": "_mask",
    "omegaconf.basecontainer": "_resolvers",
    "typing": "_is_protocol _is_runtime_protocol",
    "random": "_inst",
    "tempfile": "_finalizer _TemporaryFileWrapper",
    "threading": "_threading_atexits",
    "torch": "_C _tensor_str",
    "torch._C": """_current_graph_task_id _autograd _are_functorch_transforms_active _is_fwd_grad_enabled
        _len_torch_dispatch_stack""",
    "torch._C._autograd": "_get_current_graph_task_keep_graph _top_saved_tensors_default_hooks",
    "torch._ops:OpOverload": "_schema",
    "torch.autograd.forward_ad": "_current_level",
    "torch.nn.modules.module": "_has_any_global_hook _backward_pre_hooks",
    "torch.utils._python_dispatch": "_python_dispatch",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
    "torch._dynamo.eval_frame": "_dynamic _orig_mod _torchdynamo_orig_callable",
    "torch._dynamo.convert_frame": "_torchdynamo_orig_backend",
    "torch.autograd:Variable": "_execution_engine",
    "torch.cuda": "_lazy_seed_tracker",
    "torch.distributed.distributed_c10d": "_world _World _abort_process_group",
    "torch.distributed.fsdp._common_utils": "_fsdp_flattened",
    "torch.distributed.fsdp._fully_shard._fsdp_param": "_fsdp_orig_uid",
    "torch.nn.parallel:DistributedDataParallel": "_update_process_group",
    "torch.nn:Module": """_parameters _call_impl _compiled_call_impl _forward_hooks _forward_pre_hooks
        _forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs _state_dict_pre_hooks _load_state_dict_pre_hooks
        _load_state_dict_post_hooks""",
    "torch.optim.lr_scheduler": "_opt_called _wrapped_by_lr_sched",
    "torch.utils": "_pytree",
    "torch.utils.data:DataLoader": "_iterator",
    "torch:Tensor": "_backward_hooks _post_accumulate_grad_hooks",
    "weakref:finalize": "_registry _registered_with_atexit",
}
# tests/test_xla.py runs the code that uses these.
OF_TORCH_XLA = {"_XLAC", "_xla_runtime_is_initialized", "_lock", "_loader"}
PARTS_OF_NAMES = {"_sdp", "_sdp_enabled", "_abc_", "_field", "_confirmation", "_like"}
DOCUMENTED_OR_MODULES = {
    *("_asdict", "_replace", "_exit", "_getframe", "_render_traceback_", "_dom_classes", "_mp_fn"),
    *("_thread", "_queue", "_io", "_IOBase", "_collections_abc", "_dynamo"),
}


def names_in(node):
    match node:
        case ast.Attribute(value=ast.Name(id="self" | "run")):
            return []
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return [name]
        case ast.Constant(value=str(text)) | ast.ImportFrom(module=text) if re.fullmatch(r"[\w.]+", text):
            return text.split(".")
    return []


def test_they_are_listed_and_each_is_used_in_one_file():
    files, ours = defaultdict(set), {"_description", "_text", *PARTS_OF_NAMES}
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            ours.update([node.name] if isinstance(node, ast.FunctionDef) else [])
            for name in filter(re.compile("_[A-Za-z]").match, names_in(node)):
                files[name].add(path)
    used = files.keys() - ours - DOCUMENTED_OR_MODULES
    assert used == {*" ".join(PRIVATE.values()).split(), *OF_TORCH_XLA}
    assert not {name: files[name] for name in used if len(files[name]) > 1}


@pytest.mark.parametrize("home", PRIVATE)
def test_they_still_exist(home):
    owner = pkgutil.resolve_name(home)
    missing = [name for name in PRIVATE[home].split() if not hasattr(owner, name) and f".{name}." not in f".{home}."]
    assert not [name for name in missing if not re.search(rf"\b{name}\b", inspect.getsource(owner))]
