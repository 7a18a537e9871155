"""Write a Q-network, with its input scaling, to a file that runs without pocketdqn."""

import contextlib
import copy
import io
import logging
import warnings
from pathlib import Path

import torch

from pocketdqn.errors import Failure, InputError, import_extra
from pocketdqn.evaluation.policy import GreedyQPolicy, Policy
from pocketdqn.storage.files import write_bytes
from pocketdqn.trunk import list_trunks


def require_export_path(path: Path) -> None:
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"--out {path} has an unsupported extension; use .pt2 or .onnx.")
    if path.exists() or not path.parent.is_dir():
        raise InputError(f"--out {path} exists, or its directory does not; choose another path.")
    if path.suffix.lower() == ".onnx":
        import_extra("onnxscript", "An ONNX file", extra="onnx")


def export_policy(policy: Policy, path: Path) -> None:
    """The file maps `observations`, a batch of any size, to `q_values`."""
    if not isinstance(policy, GreedyQPolicy):
        raise InputError(f"export needs a network, and this is a {policy.config.agent} agent.")
    network = copy.deepcopy(policy.network).requires_grad_(False)
    for trunk in list_trunks(network):
        trunk.use_sparse_kernels = False
    for weight in network.parameters():
        weight.data = weight.data.contiguous()
    example = torch.stack([torch.from_numpy(policy.observation_space.sample()) for _ in range(2)])
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns about optional packages
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            contents = _serialize_network(network, example, path.suffix.lower())
    except Exception as error:  # tracing a user's network can fail in any way
        cause = (str(error) or repr(error)).splitlines()[0]
        raise Failure(f"torch cannot export `{policy.config.network}`: {cause}") from None
    write_bytes(path, contents)


def _serialize_network(network: torch.nn.Module, example: torch.Tensor, suffix: str) -> bytes:
    program = torch.export.export(network, (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    if suffix == ".onnx":
        converted = torch.onnx.export(program, input_names=["observations"], output_names=["q_values"])
        return converted.model_proto.SerializeToString()  # type: ignore[union-attr]
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()
