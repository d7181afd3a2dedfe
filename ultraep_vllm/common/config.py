"""The settings behind `--moe-balancer-config`."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

from ultraep_vllm.common.settings import RouteSetting

MAX_SLOTS = 8
_RANGES = {
    "slots": (1, MAX_SLOTS),
    "copy_cost": (0, 2**24),
    "min_tokens": (1, 2**31 - 1),
    "domain_size": (1, 256),
    "timeout": (1, 86_400),
    "port": (1, 65_535),
}
_SWITCHES = ("prefetch", "relay", "poison_slots", "rehome", "adapt", "control", "waterfill")
_KERNELS = ("triton", "twin")
ExpertKernelSetting = Literal["auto", "vllm", "balancer"]


@dataclass(frozen=True)
class BalancerConfig:
    """The settings as the user gave them. `None` leaves one to be chosen or measured at start."""

    slots: int | None = None
    copy_cost: int | None = None
    min_tokens: int | None = None
    route: RouteSetting = "auto"
    domain_size: int | None = None
    placement: str | None = None
    prefetch: bool = True
    overlap: float | None = None
    relay: bool | None = None
    timeout: int = 60
    kernels: Literal["triton", "twin"] | None = None
    poison_slots: bool = False
    rehome: bool | None = None
    history: bool | str = True
    expert_kernel: ExpertKernelSetting = "auto"
    waterfill: bool = False
    adapt: bool = True
    control: bool = False
    port: int | None = None
    host: str = "127.0.0.1"

    def __post_init__(self) -> None:
        for field in fields(self):
            name = field.name
            value = getattr(self, name)
            if value is None and field.default is None:
                continue
            if name in _RANGES:
                low, high = _RANGES[name]
                if type(value) is not int or not low <= value <= high:
                    raise ValueError(f"'{name}' must be a whole number from {low} to {high:,}, got {value!r}")
            elif name in _SWITCHES and not isinstance(value, bool):
                raise ValueError(f"'{name}' must be true or false, got {value!r}")
        if self.overlap is not None and (type(self.overlap) not in (int, float) or not 0 <= self.overlap <= 1):
            raise ValueError(f"'overlap' must be a number from 0 to 1, got {self.overlap!r}")
        if not isinstance(self.placement, str | None):
            raise ValueError(f"'placement' must be the path of a file from `ultraep place`, got {self.placement!r}")
        if not isinstance(self.history, bool | str) or self.history == "":
            raise ValueError(f"'history' must be true, false or the path of a folder, got {self.history!r}")
        if self.expert_kernel not in get_args(ExpertKernelSetting):
            raise ValueError(f"'expert_kernel' must be 'auto', 'vllm' or 'balancer', got {self.expert_kernel!r}")
        if not isinstance(self.host, str) or not self.host:
            raise ValueError(f"'host' must be an address such as 0.0.0.0, got {self.host!r}")
        if "host" in self.overridden and self.port is None:
            raise ValueError("'host' has no effect alone: give 'port' too")
        if self.route not in get_args(RouteSetting):
            raise ValueError(f"'route' must be 'auto', 'plan' or 'table', got {self.route!r}")
        if self.kernels not in (None, *_KERNELS):
            raise ValueError(f"'kernels' must be 'triton' or 'twin', got {self.kernels!r}")

    @classmethod
    def parse(cls, settings: Any) -> Self:
        if not isinstance(settings, Mapping):
            raise ValueError(f'expected a JSON object such as {{"slots": 4}}, got {settings!r}')
        known = [field.name for field in fields(cls)]
        # vLLM's flags take either spelling, and YAML files tend to use dashes.
        named = {str(name).replace("-", "_"): value for name, value in settings.items()}
        for name in named:
            if name not in known:
                nearest = difflib.get_close_matches(name.lower(), known, n=1)
                hint = f"did you mean '{nearest[0]}'? " if nearest else ""
                raise ValueError(f"unknown setting {name!r}: {hint}The settings are {', '.join(known)}")
        return cls(**named)

    @property
    def overridden(self) -> tuple[str, ...]:
        """The names of the settings that differ from their defaults."""
        return tuple(field.name for field in fields(self) if getattr(self, field.name) != field.default)
