"""Keeps the load history from one start to the next. No fault of its file may cost more than one line in the log."""

import contextlib
import hashlib
import re
import socket
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.placement.history_file import SavedHistory
from ultraep_vllm.plugin.config import server_role

logger = init_logger("vllm.ultraep")

# The time between two saves doubles, so that a short run is saved too.
_FIRST_SAVE_SECONDS = 1
_MAX_SAVE_SECONDS = 60
_SHUTDOWN_SECONDS = 2  # A shutdown waits no longer than this for a slow disk.
# The Hub's cache keeps a model in models--owner--name/snapshots/revision.
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[^/]+/?")


class HistoryKeeper:
    """One for each rank. Making it runs collectives, after which all ranks have the same `found`.

    layers: the numbers of this pipeline stage's MoE layers. Each stage has a file of its own.
    folder: None for the default one.
    """

    def __init__(
        self, config: VllmConfig, folder: str | None, group: ExpertParallelGroup, layers: list[int], num_experts: int
    ) -> None:
        self._model = _model_name(config.model_config.model)
        self._role = _role_name(config)
        self._layers = layers
        key = repr((self._model, config.model_config.architectures, layers, num_experts))
        short_name = re.sub(r"[^\w.-]", "_", Path(self._model).name, flags=re.ASCII)[:64]
        file_name = f"{short_name}-{self._role}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
        self.path = Path(folder or Path(envs.VLLM_CACHE_ROOT, "ultraep", "history")).expanduser() / file_name

        hosts = group.gather(socket.gethostname())
        self._is_writer = hosts.index(hosts[group.rank]) == group.rank
        self.found = self._agree(group, num_experts)
        self._writer: threading.Thread | None = None
        self._save_seconds = _FIRST_SAVE_SECONDS
        self._next_save_time = 0.0
        self._has_unsaved_steps = False
        self._has_warned = False

    def _agree(self, group: ExpertParallelGroup, num_experts: int) -> SavedHistory | None:
        """Hosts may hold different files, so all take the one with the longest history."""
        own = None
        problem = None
        try:
            if self._is_writer and self.path.exists():
                own = SavedHistory.read(self.path)
                own.check_fits(self._model, self._role, self._layers, num_experts)
        except (OSError, ValueError) as error:
            own = None
            problem = f"{self.path}: {error}"
        histories, problems = zip(*group.gather((own, problem)), strict=True)
        if any(problems) and group.rank == 0:
            logger.warning("UltraEP ignores the saved load history %s.", next(filter(None, problems)))
        return max(filter(None, histories), key=lambda history: history.batches, default=None)

    def end_step(self, recorder: LoadRecorder) -> None:
        self._has_unsaved_steps = self._is_writer
        self.save_if_due(recorder)

    def save_if_due(self, recorder: LoadRecorder) -> None:
        """Call this from the step's thread, also while the server is idle. It waits for nothing."""
        if self._has_unsaved_steps and time.monotonic() >= self._next_save_time:
            self._start_saving(recorder)

    def close(self, recorder: LoadRecorder) -> None:
        self._wait_for_writer()
        if self._has_unsaved_steps:
            # An interpreter that is already exiting starts no more threads.
            with contextlib.suppress(RuntimeError):
                self._start_saving(recorder)
                self._wait_for_writer()

    def _wait_for_writer(self) -> None:
        if self._writer:
            self._writer.join(_SHUTDOWN_SECONDS)

    def _start_saving(self, recorder: LoadRecorder) -> None:
        if self._writer and self._writer.is_alive():
            return
        self._has_unsaved_steps = False
        self._next_save_time = time.monotonic() + self._save_seconds
        self._save_seconds = min(2 * self._save_seconds, _MAX_SAVE_SECONDS)
        # A daemon thread cannot keep the process alive on a disk that hangs.
        arguments = (recorder.request_load_summary(), recorder.settings.costs.read)
        self._writer = threading.Thread(target=self._save, args=arguments, name="ultraep-history", daemon=True)
        self._writer.start()

    def _save(self, pending_summary: Future[LoadSummary], read_cost: float) -> None:
        summary = pending_summary.result()
        if not summary.load.any():
            return
        try:
            SavedHistory.of(summary, self._model, self._role, self._layers, read_cost).write(self.path)
        except OSError as error:
            if not self._has_warned:
                logger.warning("UltraEP cannot save its load history in %s: %s.", self.path.parent, error.strerror)
            self._has_warned = True


def _model_name(model: str) -> str:
    """The same name for a model of the Hub, whether vLLM is online or has replaced the name by a path."""
    snapshot = _SNAPSHOT.fullmatch(model)
    return snapshot[1].replace("--", "/") if snapshot else model


def _role_name(config: VllmConfig) -> str:
    role = server_role(config)
    if role != "mixed" or config.kv_transfer_config is None:
        return role
    # NIXL's prefill and decode instances both say `kv_both`, but they differ in these flags.
    return f"{config.parallel_config.all2all_backend}-{config.scheduler_config.max_num_batched_tokens}"
