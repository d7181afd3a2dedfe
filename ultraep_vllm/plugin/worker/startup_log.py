"""The log lines with which the start ends: what was set up, the memory that it takes, and the costs."""

from collections.abc import Mapping

from vllm.logger import init_logger

from ultraep_vllm.balancer.routes import min_switched_load, small_batch_pairs
from ultraep_vllm.common.report import ServerInfo

logger = init_logger("vllm.ultraep")

_WHAT_LARGE_BATCHES_DO = {
    "auto": "take a plan or the table, whichever is quicker",
    "plan": "are planned",
    "table": "take the table",
}


def log_setup(info: ServerInfo, max_tokens: int) -> None:
    settings = info.settings
    logger.info(
        f"UltraEP self-check passed. Mode {info.mode}: {len(info.layers)} MoE layers, {settings.num_ranks} ranks in "
        f"domains of {settings.num_ranks // settings.num_domains}, {settings.num_slots} slots a rank. "
        f"Batches of {settings.min_tokens} tokens or more {_WHAT_LARGE_BATCHES_DO[settings.route]}."
    )
    if settings.min_tokens <= max_tokens:
        return
    if info.mover != "none":
        logger.info(
            "UltraEP balances by moving experts alone: plans pay from %d tokens, and a batch has at most %d.",
            settings.min_tokens,
            max_tokens,
        )
    else:
        logger.warning(
            "UltraEP will plan no batch: on this machine that pays from %d tokens, and a batch has at most %d. "
            "Raise --max-num-batched-tokens, or set 'min_tokens' in --moe-balancer-config.",
            settings.min_tokens,
            max_tokens,
        )


def log_memory(bytes_by_part: Mapping[str, int]) -> None:
    parts = [f"{nbytes / 2**20:,.1f} MiB for {part}" for part, nbytes in bytes_by_part.items() if nbytes]
    logger.info(f"UltraEP takes {sum(bytes_by_part.values()) / 2**20:,.1f} MiB on each rank: {', '.join(parts)}.")


def log_costs(info: ServerInfo, communicator: str | None, move_seconds: float | None) -> None:
    costs = info.settings.costs

    def duration(cost: float) -> str:
        """A cost is a multiple of the time of one token-expert pair."""
        return f"{cost * costs.pair_seconds * 1e6:,.1f} us"

    origin = "from the given copy_cost" if "copy_cost" in info.overridden else "measured"
    pairs_for_1000_tokens = 1000 * info.settings.top_k / info.settings.num_ranks
    line = (
        f"UltraEP's costs, {origin}: {costs.pair_seconds * 1e6:,.3f} us for one token in one expert, "
        f"{duration(costs.copy)} to copy an expert (copy_cost {costs.copy}), "
        f"{duration(costs.read)} to read one, and {duration(costs.plan)} to plan a layer. "
        f"A prefetch is hidden for {duration(costs.window)}, plus "
        f"{duration(costs.window_per_load * pairs_for_1000_tokens)} for each 1,000 tokens of a batch."
    )
    if costs.min_window_load:
        min_tokens = 1000 * costs.min_window_load / pairs_for_1000_tokens
        line += f" It is not hidden in full CUDA graphs, so batches under {min_tokens:,.0f} tokens get none."
    if costs.shared_per_load:
        line += (
            f" The shared expert hides {duration(costs.shared_per_load * pairs_for_1000_tokens)} of a plan and its "
            f"copies for each 1,000 tokens, but never the first {duration(costs.plan_fixed)}."
        )
    if info.device == "cuda" and info.settings.route == "auto" and costs.plan_fixed:
        min_tokens = 1000 * min_switched_load(costs) / pairs_for_1000_tokens
        line += f" In CUDA graphs, batches can be planned from about {min_tokens:,.0f} tokens."
    if costs.agreement:
        sizes = [small_batch_pairs(bucket) / info.settings.top_k for bucket in info.settings.agreeing_buckets]
        where = f"in batches of about {sizes[0]:,.0f} to {sizes[-1]:,.0f} tokens" if sizes else "in no batch"
        line += f" A choice of copies needs an all-reduce of {duration(costs.agreement)}, which pays {where}."
    if info.mover != "none":
        speed = "" if move_seconds is None else f", in {move_seconds * 1e6:,.1f} us each"
        line += f" Experts move over {communicator}{speed}."
    logger.info(line)
