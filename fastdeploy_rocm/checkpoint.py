"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub_settings
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm as hub_tqdm
from pydantic import BaseModel

from fastdeploy_rocm.validation import one_line_errors

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SENTENCEPIECE_MODELS = ("tokenizer.model", "spm.model", "ernie_token_100k.model")
# A timeout that is set to mean "never" would overflow the HTTP library's poll.
hub_settings.HF_HUB_ETAG_TIMEOUT = min(hub_settings.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

# These come first, so that a model which cannot run is refused before its weights are downloaded.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    *SENTENCEPIECE_MODELS,
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHTS_INDEX,
]


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    on_hub: bool

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder, on_hub=False)
        if folder.exists():
            raise ValueError(f"'{name}' is a file; give the folder that holds the checkpoint")
        return cls(name, _download(name, revision, SMALL_FILES, _NoBar), on_hub=True)

    def has(self, file: str) -> bool:
        path = self.folder / file
        # Hub snapshots hold links. Without its target, an optional file must not pass for absent.
        if path.is_symlink() and not path.exists():
            raise ValueError(f"{path} is a broken link, so the checkpoint is incomplete")
        return path.is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        if not self.has(file):
            raise ValueError(f"'{self.name}' has no {file}")
        try:
            content = json.loads((self.folder / file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.folder / file} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{self.folder / file} does not hold a JSON object")
        return content

    def read[Schema: BaseModel](self, file: str, schema: type[Schema]) -> Schema:
        with one_line_errors(self.folder / file):
            return schema.model_validate(self.read_json(file))

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        names = [WEIGHTS]
        if self.has(WEIGHTS_INDEX) and not self.has(WEIGHTS):
            names = sorted(set(self.read(WEIGHTS_INDEX, _Index).weight_map.values()))
        for name in names:
            if Path(name).name != name:
                raise ValueError(f"{WEIGHTS_INDEX} names {name!r}, which is outside its folder")
        if self.on_hub and not all(map(self.has, names)):
            # A snapshot's folder is named after its commit, so the weights match the config.
            _download(self.name, self.folder.name, names)
        for name in names:
            if not self.has(name):
                hint = f" or {WEIGHTS_INDEX}; only safetensors are read" if name == WEIGHTS else ""
                raise ValueError(f"'{self.name}' has no {name}{hint}")
        return [self.folder / name for name in names]


class _NoBar(hub_tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _download(
    name: str, revision: str | None, files: list[str], bar: type[hub_tqdm] = hub_tqdm
) -> Path:
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar)
        )
    except hub_errors.HFValidationError:
        raise ValueError(f"'{name}' is neither a folder nor a valid Hub name") from None
    except Exception as error:  # the client passes on its HTTP and storage libraries' own errors
        cause = _explain(error, revision)
        raise ValueError(
            f"'{name}' is not a folder, and cannot be fetched from the Hub: {cause}"
        ) from None


def _explain(error: BaseException, revision: str | None) -> str:
    if not isinstance(error, hub_errors.HfHubHTTPError | hub_errors.IncompleteSnapshotError):
        error = error.__cause__ or error
    match error:
        case hub_errors.GatedRepoError():
            return "it is gated: accept its terms there, and run 'hf auth login'"
        case hub_errors.RepositoryNotFoundError():
            return "there is no such model, or it is private"
        case hub_errors.RevisionNotFoundError():
            return f"it has no revision '{revision}'"
        case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return f"access is refused ({error.response.status_code}); check the name and HF_TOKEN"
    return (str(error).strip() or type(error).__name__).splitlines()[0]
