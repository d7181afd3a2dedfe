"""Finds a trace's format from its content, and calls that format's reader."""

import argparse
import json
import zipfile
from pathlib import Path

from ultraep_vllm.core.hardware import ModelShape
from ultraep_vllm.traces import arrays, csv_files, json_files, server_trace, sglang, tensorrt, ultraep_profiler
from ultraep_vllm.traces.source import MAX_EXPERTS, RawTrace, ShapeHints, TraceError
from ultraep_vllm.traces.trace import Trace

MAX_TEXT_BYTES = 128 << 20  # Parsed text takes many times its own size in memory.

# These bytes identify the binary formats.
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80"
_SAFETENSORS_BYTES_4_TO_9 = b"\0\0\0\0{"  # The high half of the header's 64-bit length, and the start of its JSON.

_PICKLE_REFUSAL = (
    "it is a pickle, and loading it could run code: save it as .npy or safetensors, or record it with a newer release"
)


def add_trace_arguments(parser: argparse.ArgumentParser, *, is_optional: bool = False) -> None:
    trace_help = "a file or folder of expert loads; docs/replay.md lists the formats"
    parser.add_argument("trace", type=Path, nargs="?" if is_optional else None, help=trace_help)
    parser.add_argument(
        "--axes",
        choices=arrays.AXES_CHOICES,
        metavar="AXES",
        help=f"the axes of an array whose file does not name them: {' or '.join(arrays.AXES_CHOICES)}",
    )
    parser.add_argument(
        "--experts", type=int, help="the number of experts in each layer, for a file that lists only those with load"
    )


def read_trace(
    path: Path | str, axes: str | None = None, experts: int | None = None, model: ModelShape | None = None
) -> Trace:
    """Read a file or a folder. The other arguments are the values of `--axes`, `--experts` and `--model`."""
    if model is not None and experts not in (None, model.num_experts):
        raise TraceError(f"--experts is {experts}, but the model has {model.num_experts}: leave it out")
    if experts is not None and not 1 <= experts <= MAX_EXPERTS:
        raise TraceError(f"--experts must be from 1 to {MAX_EXPERTS:,}, got {experts}")
    num_experts = experts if model is None else model.num_experts
    hints = ShapeHints(axes, num_experts, model)
    try:
        location = Path(path)
        raw = _read_folder(location, hints) if location.is_dir() else _read_file(location, hints)
        _check_hints(raw, hints)
        return Trace(raw)
    except TraceError as error:
        raise TraceError(f"cannot read {path}: {error}") from None
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise TraceError(f"cannot read {path}: a field is missing or is of the wrong kind ({error!r})") from None
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # For a damaged file, the readers' libraries raise errors of almost any kind.
        # numpy refuses a pickle with a plain `ValueError`, so only the text tells it from damage.
        if "pickle" in str(error) or "Python objects" in str(error):
            raise TraceError(f"cannot read {path}: {_PICKLE_REFUSAL}") from None
        raise TraceError(f"cannot read {path}: it is truncated or damaged ({error})") from None


def _check_hints(raw: RawTrace, hints: ShapeHints) -> None:
    """Refuse options that contradict a file which describes its own shape."""
    num_steps, num_layers, num_experts = raw.shape
    axes_to_fit = {
        arrays.COUNT_AXES: True,
        arrays.ONE_STEP_AXES: num_steps == 1,
        arrays.ONE_LAYER_AXES: num_layers == 1,
    }
    if raw.is_from_expert_ids:
        axes_to_fit = {arrays.ID_AXES: True}
    if hints.axes and not axes_to_fit.get(hints.axes):
        content = "expert ids" if raw.is_from_expert_ids else f"counts of {num_steps:,} steps and {num_layers} layers"
        raise TraceError(f"it says that it has {content}, which is not --axes {hints.axes}: leave that out")
    if hints.num_experts not in (None, num_experts):
        origin = "the model has" if hints.model else "--experts says"
        raise TraceError(f"it has {num_experts} experts a layer, but {origin} {hints.num_experts} experts")


def _read_folder(folder: Path, hints: ShapeHints) -> RawTrace:
    if (folder / tensorrt.META_FILE).exists():
        return tensorrt.read_tensorrt(folder)
    found_ids = {ultraep_profiler.trace_id_of(path) for path in folder.iterdir()}
    trace_ids = sorted(trace_id for trace_id in found_ids if trace_id is not None)
    if len(trace_ids) > 1:
        raise TraceError(
            f"it holds {len(trace_ids)} of UltraEP's traces: give one, such as {trace_ids[0]}.manifest.json"
        )
    if trace_ids:
        return ultraep_profiler.read_profiler_trace(folder, trace_ids[0])
    sglang_dumps = sorted(folder.glob("*.pt"))
    if sglang_dumps:
        return sglang.read_sglang(sglang_dumps, hints)
    if any(folder.glob("*.pkl")):
        raise TraceError(_PICKLE_REFUSAL)
    raise TraceError("the folder holds no dump of TensorRT-LLM, UltraEP or SGLang: give a file in it")


def _read_file(path: Path, hints: ShapeHints) -> RawTrace:
    with path.open("rb") as file:
        first_bytes = file.read(16)
    if path.name == tensorrt.META_FILE:
        return tensorrt.read_tensorrt(path.parent)
    trace_id = ultraep_profiler.trace_id_of(path)
    if trace_id is not None:
        return ultraep_profiler.read_profiler_trace(path.parent, trace_id)
    if first_bytes.startswith(_NPY_MAGIC):
        return arrays.read_npy(path, hints)
    if first_bytes[4:9] == _SAFETENSORS_BYTES_4_TO_9:
        return server_trace.read_server_trace(path)
    if first_bytes.startswith(_ZIP_MAGIC):
        return _read_zip(path, hints)
    if first_bytes.startswith(_PICKLE_MAGIC):
        raise TraceError(_PICKLE_REFUSAL)
    return _read_text(path, hints)


def _read_zip(path: Path, hints: ShapeHints) -> RawTrace:
    """Both `torch.save` and `np.savez` write zip archives."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("data.pkl") for name in names):
        return sglang.read_sglang([path], hints)
    if not all(name.endswith(".npy") for name in names):
        raise TraceError("it is a zip archive or a spreadsheet: unpack it, or save it as CSV")
    return arrays.read_npz(path, hints)


def _read_text(path: Path, hints: ShapeHints) -> RawTrace:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise TraceError(f"it is past the limit of {MAX_TEXT_BYTES >> 20} MiB for text: keep fewer steps, or use .npy")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    data = csv_files.COMMENT.sub("", text)
    start = data.lstrip()[:16]
    if not start:
        raise TraceError("it is empty")
    if start.lstrip('"').startswith(json_files.BASE64_NPY_PREFIX):
        return json_files.read_base64([word.strip('"') for word in data.split()], hints)
    if start[0] in "{[":
        return json_files.read_json(data, hints)
    return csv_files.read_csv(text, hints)
