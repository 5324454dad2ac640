"""Our own export layout, for a model that fits no family: our settings and our parameter names."""

from collections.abc import Mapping
from typing import Any

from loopjax.errors import UserError, require_version
from loopjax.model.config import ModelConfig
from loopjax.pretrained.family import Fields
from loopjax.pretrained.layout import Tensor, same
from loopjax.runs.folder import as_json
from loopjax.runs.saved import with_own_code
from loopjax.settings import build

MODEL_TYPE, VERSION = "loopjax", 1


def fields(config: ModelConfig) -> Fields:
    # A kernel chosen for the training machine may not exist where the export is loaded.
    settings = vars(config) | {"attention": "auto"}
    return {"model_type": MODEL_TYPE, "version": VERSION, "model": as_json(settings)}


def read(fields: Fields, config: Any) -> ModelConfig:
    """`config` supplies a user's own block, which the file only names."""
    require_version("it", "export", fields.get("version"), VERSION)
    if not isinstance(settings := fields.get("model"), dict):
        raise UserError("the section 'model' is missing. Export the model again.")
    return build(ModelConfig, "model", with_own_code(settings, config, "the model"))


def layout(parameters: Mapping[str, Any]) -> list[Tensor]:
    return [same(name, name) for name in parameters]
