"""What differs between devices: a few operations, graph capture and memory figures."""

from gaudi_models.base.options import RunOptions
from gaudi_models.errors import DeviceError
from gaudi_models.runtime.backends.base import Backend


def create_backend(options: RunOptions) -> Backend:
    if options.device == "cpu":
        from gaudi_models.runtime.backends.cpu.backend import CpuBackend
        from gaudi_models.runtime.backends.cpu.graphed import GraphedCpuBackend

        return (GraphedCpuBackend if options.graphs and not options.compile else CpuBackend)(options)
    if options.device == "cuda":
        from gaudi_models.runtime.backends.cuda import CudaBackend

        return CudaBackend(options)
    if options.on_gaudi:
        from gaudi_models.runtime.backends.hpu.backend import HpuBackend

        return HpuBackend(options)
    raise DeviceError(f"there is no backend for the device {options.device!r}")
