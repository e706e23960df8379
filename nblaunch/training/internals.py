"""What torch tells of its own state only through private names."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def backward_pass_id() -> int:
    return int(torch._C._current_graph_task_id())


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_watched_by_torch() -> bool:
    """Whether a call would be transformed, traced, hooked or made again, as in a checkpoint."""
    return bool(
        is_in_backward()
        # It is off inside an autograd function, such as a reentrant checkpoint.
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch.autograd.forward_ad._current_level >= 0
        or torch.nn.modules.module._has_any_global_hook()
        or torch.jit.is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def forward_hooks(module: nn.Module) -> list[Any]:
    return [hook for name in FORWARD_HOOKS for hook in vars(module)[name].values()]
