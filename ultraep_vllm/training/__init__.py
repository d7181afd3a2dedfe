"""Per-batch balancing for training, on plain PyTorch. docs/training.md is the manual."""

from ultraep_vllm.training.convert import parallelize
from ultraep_vllm.training.layer import BalancedExperts
from ultraep_vllm.training.model import ParallelModel
from ultraep_vllm.training.weights import ExpertWeights, own_experts

__all__ = ["BalancedExperts", "ExpertWeights", "ParallelModel", "own_experts", "parallelize"]
