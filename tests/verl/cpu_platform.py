"""verl has no CPU platform, but it takes plugins. This one lets its real FSDP engine run without a GPU."""

from types import SimpleNamespace

import torch
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA

_COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "empty_cache")


class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "test"
    device_module = SimpleNamespace(
        **vars(torch.cpu), **dict.fromkeys(_COUNTERS, lambda *_: 0), mem_get_info=lambda *_: (0, 0)
    )

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


platform_manager.set_platform(PlatformCPU())
