"""Finds a model's files, in a folder or on the Hub."""

import contextlib
import dataclasses
import glob
from pathlib import Path

from jaxft.errors import UserError, disk_problem, first_line
from jaxft.system import storage

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SETTINGS = ["*.json", "chat_template.jinja", "additional_chat_templates/*.jinja", "*.model", "merges.txt"]
_LEGAL = ["README.md", "LICENSE*", "NOTICE*", "USE_POLICY*", "USAGE_POLICY*"]
# Subfolders such as `original/` and `onnx/` hold other formats.
_IN_FOLDERS = ["*/*.json", "*/*.model"]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    name: str
    """A Hub id, or an absolute path."""
    revision: str | None
    """The commit, for a model on the Hub."""
    folder: Path

    @property
    def has_weights(self) -> bool:
        """Whether they are in `folder` already."""
        is_listed = (self.folder / SINGLE).exists() or (self.folder / INDEX).exists()
        return is_listed and all((self.folder / name).exists() for name in weight_files(self.folder))

    def fetch_weights(self) -> None:
        if self.revision:
            _download(self.name, self.revision, [SINGLE, INDEX])
            if (shards := weight_files(self.folder)) != [SINGLE]:
                _download(self.name, self.revision, [*map(glob.escape, shards)])

    def legal_files(self) -> list[Path]:
        """Its card and the files of its licence, as far as they can be had."""
        if self.revision:
            with contextlib.suppress(UserError):
                _download(self.name, self.revision, _LEGAL)
        return sorted(path for pattern in _LEGAL for path in self.folder.glob(pattern) if path.is_file())


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold a model's weights: the single one, or else those in its index."""
    if (folder / SINGLE).exists():
        return [SINGLE]
    if not (folder / INDEX).exists():
        raise UserError(
            f"{folder} holds neither {SINGLE} nor {INDEX}. jaxft never unpickles .bin weights: "
            "convert them with `jaxft from-torch`."
        )
    index = storage.read_json(folder / INDEX)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or any(
        not isinstance(file, str) or Path(file).name != file for file in files.values()
    ):
        raise UserError(f"{folder / INDEX} must have a weight_map that names files beside it.")
    return sorted(set(files.values()))


def check_name(name: str) -> None:
    """Refuses what is neither a folder nor of the form of a Hub id."""
    path = Path(name).expanduser()
    if not path.is_dir() and (path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(
            f"model.name={name} is not a folder. Give a model's folder, or a Hub id like owner/name."
        )


def find_model(name: str, revision: str = "") -> ModelFiles:
    """Locates a model. It downloads everything but the weights, so that mistakes show before the wait."""
    folder = Path(name).expanduser()
    if (folder / "metrics.jsonl").exists() and (folder / "checkpoints").is_dir():
        if not (folder / "export").is_dir():
            raise UserError(
                f"model.name={name} is a run without an export. Finish it, or use `jaxft export`."
            )
        folder /= "export"
    if folder.is_dir():
        return ModelFiles(str(folder.resolve()), None, folder.resolve())
    check_name(name)
    folder = _download(name, revision, _SETTINGS)
    return ModelFiles(name, folder.name, folder)


def _download(name: str, revision: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # Take the commit that files are served from: a mirror's API can name one that it cannot list.
        with contextlib.suppress(errors.EntryNotFoundError):
            revision = Path(hf_hub_download(name, "config.json", revision=revision or None)).parent.name
        return Path(
            snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, ignore_patterns=_IN_FOLDERS
            )
        )
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        raise UserError(f"model.name={name} is gated. {fix}") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"model.revision={revision} does not exist in {name}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        fix = "Check the spelling; for a private model run `hf auth login`."
        raise UserError(f"model.name={name} is neither a folder nor a model on the Hub. {fix}") from error
    except Exception as error:  # The HTTP client's and the storage client's errors share no base.
        if not isinstance(error, errors.LocalEntryNotFoundError) and (problem := disk_problem(error)):
            raise UserError(f"Cannot download {name} into HF_HOME: {problem}.") from error
        cause = first_line(error.__cause__ or error)
        fix = "Check the name, the network and HF_HUB_OFFLINE, or give a folder."
        raise UserError(
            f"model.name={name} is not in the cache and cannot be fetched ({cause}). {fix}"
        ) from error
