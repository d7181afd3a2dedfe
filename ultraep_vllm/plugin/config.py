"""What the user asked of the plugin. It travels to every process in vLLM's `additional_config`, as plain JSON."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, Literal, Self, get_args

from ultraep_vllm.common.config import BalancerConfig
from ultraep_vllm.common.settings import Mode
from ultraep_vllm.vllm_compat import releases

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

MODES = get_args(Mode)
PolicyName = Literal["none", "vllm", "ultraep"]  # Whose policy moves the experts.
Role = Literal["prefill", "decode", "mixed"]

# The keys in `additional_config`.
MODE_KEY = "moe_balancer"
CONFIG_KEY = "moe_balancer_config"
UNSET_POLICY_KEY = "moe_balancer_open_policy"
UNSET_COMMUNICATOR_KEY = "moe_balancer_open_communicator"
HAS_API_KEYS_KEY = "moe_balancer_has_keys"

# vLLM logs its configuration, so the API keys themselves go through the environment.
API_KEYS_VARIABLE = "ULTRAEP_API_KEYS"
# vLLM's EPLB prefers NIXL, which would have to register the memory that the ranks share. gloo needs no registration.
FALLBACK_COMMUNICATOR: Final = "torch_gloo"


@dataclass(frozen=True)
class PluginConfig:
    """The values of `--moe-balancer` and `--moe-balancer-config`."""

    mode: Mode  # How the model is loaded. One that a client may switch on is loaded as in mode `ultraep`.
    balancer: BalancerConfig
    starts_observing: bool = False
    # With `--enable-eplb`, vLLM fills in its own defaults. These say which of them the plugin may still choose.
    is_eplb_policy_unset: bool = False
    is_eplb_communicator_unset: bool = False

    @classmethod
    def read(cls, additional_config: object) -> Self | None:
        """Returns None if the user did not ask for a balancer."""
        given = additional_config if isinstance(additional_config, dict) else {}
        mode = given.get(MODE_KEY)
        settings = given.get(CONFIG_KEY)
        if mode is None:
            if settings is not None:
                raise ValueError("--moe-balancer-config has no effect alone: add --moe-balancer ultraep")
            return None
        if mode not in MODES:
            raise ValueError(f"--moe-balancer must be one of {', '.join(MODES)}, got {mode!r}")
        try:
            balancer = BalancerConfig.parse({} if settings is None else settings)
        except ValueError as error:
            raise ValueError(f"--moe-balancer-config: {error}") from None
        if mode == "none" and balancer.port is not None:
            raise ValueError("--moe-balancer none records nothing to serve on 'port': drop it, or use observe")
        if mode == "none" and balancer.control:
            raise ValueError("--moe-balancer none cannot be switched on by 'control': start with observe")
        return cls(
            "ultraep" if balancer.control else mode,
            balancer,
            starts_observing=mode == "observe",
            is_eplb_policy_unset=UNSET_POLICY_KEY in given,
            is_eplb_communicator_unset=UNSET_COMMUNICATOR_KEY in given,
        )

    def policy_name(self, parallel: "ParallelConfig") -> PolicyName:
        """The policy that the flags ask for. `EplbDriver` may still find that no expert can move."""
        is_balancing = self.mode == "ultraep"
        rehomes = self.balancer.placement is None if self.balancer.rehome is None else self.balancer.rehome
        is_asked_for = parallel.enable_eplb or (is_balancing and rehomes)
        if not is_asked_for or not releases.eplb_rebalances(parallel.eplb_config):
            return "none"
        user_named_policy = parallel.eplb_config.policy is not None and not self.is_eplb_policy_unset
        return "ultraep" if is_balancing and not user_named_policy else "vllm"


def server_role(config: "VllmConfig") -> Role:
    """The batches that this server runs, as far as its KV connector says."""
    kv_role = config.kv_transfer_config.kv_role if config.kv_transfer_config else None
    if kv_role == "kv_producer":
        return "prefill"
    return "decode" if kv_role == "kv_consumer" else "mixed"


def with_flag_values(additional_config: Any, mode: object, settings: object) -> Any:
    """Returns `additional_config` with the two flags' values in it. Raises ValueError if they are not valid."""
    values = {}
    if mode is not None:
        values[MODE_KEY] = mode
    if settings is not None:
        values[CONFIG_KEY] = settings
    if not values:
        return additional_config
    if not isinstance(additional_config, dict | None):
        raise ValueError("--moe-balancer needs --additional-config, if given, to be a JSON object")
    merged = {**(additional_config or {}), **values}
    PluginConfig.read(merged)
    return merged
