"""The one release of vLLM whose seams are known."""

SUPPORTED_VLLM = "0.35"


def mismatch(version: str) -> str | None:
    """What to tell a user of this version of vLLM, unless it is the supported one."""
    if version.startswith(f"{SUPPORTED_VLLM}."):
        return None
    return f"ultraep-vllm does not support vLLM {version}: install vllm=={SUPPORTED_VLLM}.*"
