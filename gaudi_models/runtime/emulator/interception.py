"""Every torch call of the process passes through here, and those that touch the card are held to its rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default

from gaudi_models.runtime.emulator.calls import DESCRIBING, changes_in_place, survey, tensors_in, why_the_host_waits
from gaudi_models.runtime.emulator.card import CARD, CardError, Operation
from gaudi_models.runtime.emulator.placement import HPU, note_view, on_card, place, upload, view_history
from gaudi_models.runtime.emulator.torch_ops import OF_THE_CARD, matmul

Function = Callable[..., Any]
_CPU = torch.device("cpu")
_VIEW_PROPERTIES = ("T", "mT", "data")
_FROM_HOST_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


class Interception(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # torch.compile sees CPU tensors; the rules apply when its graph runs
            return _trace(func, args, kwargs)
        name = func.__name__
        if name == "__get__":
            return _get_property(func, args[0])
        if name in DESCRIBING:
            return func(*args, **kwargs)
        if _names_card(default.CURRENT_DEVICE) and func in default._device_constructors():  # with torch.device("hpu")
            kwargs = kwargs | {"device": kwargs.get("device") or HPU}
        if kwargs.get("pin_memory"):  # Pinning only speeds a copy up, and torch alone has no allocator for it.
            kwargs = kwargs | {"pin_memory": False}
        if name in _TRANSFERS:
            return _TRANSFERS[name](func, args, kwargs)
        if name in _FROM_HOST_DATA or kwargs.get("device") is not None:
            return _create(func, name, args, kwargs)
        return _compute(func, name, args, kwargs)


def intercept() -> None:
    """For the life of the process. torch.compile must not take the calls between a guest's regions for regions."""
    if CARD.guest and torch.__version__ >= "2.7":
        from torch._C._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        skip = FrameAction.SKIP
        set_code_exec_strategy(Interception.__torch_function__.__code__, FrameExecStrategy(skip, skip))
    Interception().__enter__()


def _trace(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is Tensor.unflatten:  # Under a mode, the method would end the region.
        func = torch.unflatten
    elif func is torch.matmul and kwargs.get("out") is not None:
        func = matmul
    elif func is Tensor.to and len(args) > 1 and _names_card(args[1]):
        args = (args[0], _CPU, *args[2:])
    return func(*args, **(kwargs | {"device": _CPU} if _names_card(kwargs.get("device")) else kwargs))


def _names_card(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).startswith("hpu")


def _get_property(getter: Any, tensor: Tensor) -> Any:
    name = getter.__self__.__name__
    if name in ("device", "is_cpu") and on_card(tensor):
        return HPU if name == "device" else False
    if name == "grad" and on_card(tensor) and (gradient := getter(tensor)) is not None:
        place(gradient)  # autograd's engine made it, out of our sight
        return gradient
    return _compute(getter, name, (tensor,), {}) if name in _VIEW_PROPERTIES else getter(tensor)


def _compute(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], create: bool = False) -> Any:
    tensors: list[Tensor] = []
    signature = (name, survey(args, tensors), survey(kwargs, tensors) if kwargs else None)
    hosted = [tensor for tensor in tensors if not on_card(tensor)]
    if len(hosted) == len(tensors) and not create:
        return func(*args, **kwargs)
    in_place = changes_in_place(name, kwargs)
    if name in CARD.ops_on_the_cpu:
        CARD.fallbacks[name] += 1
    if CARD.guest or name in ("index_copy_", "gelu"):
        func = OF_THE_CARD.get(name, func)
    if CARD.guest and name in ("__getitem__", "__setitem__") and on_card(tensors[0]):
        indices = {id(each) for each in tensors_in(args[1])}  # torch uploads them, which our own code must not need.
        hosted = [tensor for tensor in hosted if id(tensor) not in indices]
    # As on any accelerator, a single number may come from the host.
    if hosted and not create and (any(tensor.dim() for tensor in hosted) or (in_place and not on_card(tensors[0]))):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in hosted)
        raise CardError(f"{name}: expected all tensors on the card, and found host tensors of shape {shapes}")
    if len(hosted) < len(tensors) and (why := why_the_host_waits(name, args, kwargs, tensors)):
        CARD.wait(why)
    if CARD.tape is not None and not CARD.guest and in_place and view_history(tensors[0]) is not None:
        raise CardError(f"{name} changes a view in place while a graph is captured, which HPU graphs do not support")

    if name == "mixture_of_experts" and torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        raise CardError("mixture_of_experts is not known to have a backward")
    result = func(*args, **kwargs)
    outputs = tensors_in(result)
    fresh = [place(output) for output in outputs]
    view = not (in_place or any(fresh)) and bool(outputs)
    if view:
        if outputs[0] is tensors[0]:
            return result  # nothing happened, as in contiguous() on a contiguous tensor
        for index, output in enumerate(outputs):
            note_view(output, tensors[0], hash((signature, index)))
    elif result is not None and not outputs:
        return result  # a Python value
    CARD.issue(signature, view)
    if CARD.tape is not None and not view:  # a view follows its source without being made again
        results = [output if new else None for output, new in zip(outputs, fresh, strict=True)]
        CARD.tape.append(Operation(func, args, kwargs, results))
    return result


def _create(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call that says where its result goes."""
    device, source = kwargs.get("device"), args[0] if args and isinstance(args[0], Tensor) else None
    from_card = source is not None and on_card(source)
    to_card = from_card if device is None else _names_card(device)
    if to_card:
        kwargs = kwargs | {"device": _CPU}
    if name not in _FROM_HOST_DATA:
        return _compute(func, name, args, kwargs, create=True) if to_card else func(*args, **kwargs)
    if name != "new_tensor" and from_card and to_card:
        return _compute(func, name, args, kwargs)
    if any(map(on_card, tensors_in(args[name == "new_tensor" :]))):
        CARD.wait(f"a read back to the host ({name})")
    result = func(*args, **kwargs)
    return upload(result) if to_card else result.clone() if on_card(result) else result


def _to(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, values = args[0], (*args[1:], *kwargs.values())
    target = next((value for value in values if isinstance(value, (str, torch.device, Tensor))), None)
    if target is None:
        return _compute(func, func.__name__, args, kwargs)
    if isinstance(target, Tensor):
        to_card, dtype = on_card(target), target.dtype
    else:
        to_card, dtype = _names_card(target), next((v for v in values if isinstance(v, torch.dtype)), tensor.dtype)
    if on_card(tensor) and to_card:
        return _compute(Tensor.to, "to", (tensor, dtype), {"copy": kwargs.get("copy", False)})
    if to_card:
        return upload(tensor.to(dtype))
    return func(_download(tensor), *args[1:], **kwargs)


def _download(tensor: Tensor) -> Tensor:
    if not on_card(tensor):
        return tensor
    CARD.wait("a copy to the host")
    return tensor.clone()


def _copy(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one op that may take a tensor from each side."""
    target, source, *rest = args
    if isinstance(source, Tensor) and on_card(source) != on_card(target):
        source = upload(source) if on_card(target) else _download(source)
    return _compute(func, "copy_", (target, source, *rest), kwargs)


def _to_numpy(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if on_card(args[0]):
        raise TypeError("can't convert an hpu tensor to numpy; copy it to the host first")
    return func(*args, **kwargs)


_TRANSFERS: dict[str, Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]] = {
    "to": _to,
    "type_as": _to,
    "cpu": lambda func, args, kwargs: _download(args[0]),
    "copy_": _copy,
    "pin_memory": lambda func, args, kwargs: args[0].clone(),
    "numpy": _to_numpy,
    "__array__": _to_numpy,
}
