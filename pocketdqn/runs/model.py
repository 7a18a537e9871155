"""`model.pt`: an agent's weights, with the settings that rebuild it and the identity of its code."""

from pathlib import Path
from typing import Any, NamedTuple

from pocketdqn.config.groups import Config
from pocketdqn.errors import InputError
from pocketdqn.runs.directory import RunDirectory, parse_stored_config, serialize_config
from pocketdqn.storage.files import read_tensors, write_tensors


class ModelFile(NamedTuple):
    config: Config
    steps: int
    weights: Any  # a state dict
    sources: dict[str, str]  # digests of the code that trained it; empty before format 5

    def write(self, path: Path) -> None:
        weights = {name: tensor.contiguous() for name, tensor in self.weights.items()}
        contents = {"steps": self.steps, "weights": weights, "sources": self.sources}
        write_tensors(path, "model", serialize_config(self.config) | contents)


def find_model_path(run: Path) -> Path:
    """Return the model file that `run` is, or holds."""
    candidates = [path for path in (run, RunDirectory(run).model_path) if path.suffix == ".pt" and path.is_file()]
    if candidates:
        return candidates[0]
    directory = RunDirectory.from_path(run)
    if directory.model_path.exists():
        return directory.model_path
    if directory.summary_path.exists():
        raise InputError(f"{directory.path} holds logs and scores but no model.pt; `report` can show those.")
    raise InputError(f"{directory.path} has no model.pt yet; continue it with `resume {directory.path}`.")


def read_model(path: Path) -> ModelFile:
    stored = read_tensors(path, "model")
    config = parse_stored_config(path, stored)
    return ModelFile(config, stored.get("steps", 0), stored.get("weights"), stored.get("sources", {}))
