"""The pretrained weights of the backbone: one pinned safetensors file, from the cache, a local path or the hub."""

import hashlib
import shutil
from pathlib import Path

from plantppl.errors import InputError
from plantppl.io.paths import resolve_local_file
from plantppl.io.writing import PathLike, write_atomically

# The only download that plantppl makes. Nothing in a model file can change it.
ARCHITECTURE = "vit_small_patch14_dinov2.lvd142m"
REPOSITORY = f"timm/{ARCHITECTURE}"
REVISION = "4610ca143709d58a633b6397a74412c2c3842454"
FILE_NAME = "model.safetensors"
SHA256 = "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
URL = f"https://huggingface.co/{REPOSITORY}/resolve/{REVISION}/{FILE_NAME}"


def get_cache_directory(name: str) -> Path:
    """Return plantppl's directory `name` in the Hugging Face assets cache, and create it."""
    from huggingface_hub import cached_assets_path

    return cached_assets_path("plantppl", "dinov2", name)


def install_weights(path: PathLike) -> None:
    """Verify the local weights file `path` and copy it to the cache, so that a saved model finds it offline."""
    if not Path(path).is_file():
        raise InputError(f"backbone must be auto, color, dinov2 or the path of a weights file, not '{path}'.")
    source, destination = resolve_local_file(path), get_cache_directory("weights") / FILE_NAME
    _verify_weights(source)
    if not (destination.exists() and destination.samefile(source)):
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)


def find_weights() -> Path:
    """Return the verified weights file. The hub is contacted only if no cache has it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    installed_path = get_cache_directory("weights") / FILE_NAME
    path = (
        installed_path
        if installed_path.exists()
        else try_to_load_from_cache(REPOSITORY, FILE_NAME, revision=REVISION)
    )
    if not isinstance(path, str | Path):
        try:
            path = hf_hub_download(REPOSITORY, FILE_NAME, revision=REVISION, token=False)
        except Exception as error:  # the hub's client raises many unrelated types
            raise InputError(
                f"These images need the DINOv2 backbone, and its weights could not be downloaded "
                f"({type(error).__name__}). Get {URL} (88 MB) on another machine, and copy it to {installed_path}. "
                "A new fit also takes its path as backbone= (--backbone), or backbone='color' to use color alone."
            ) from error
    _verify_weights(Path(path))
    return Path(path)


def _verify_weights(path: Path) -> None:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != SHA256:
        raise InputError(
            f"{path} is not the DINOv2-small weights file: its SHA-256 is {digest[:12]}..., and the expected one is "
            f"{SHA256[:12]}.... Replace it with {URL}."
        )
