"""Our own export layout, for a model that fits no family: our settings and our parameter names."""

from collections.abc import Mapping
from typing import Any

from loopjax.errors import UserError
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields
from loopjax.pretrained.tensors import Tensor, same
from loopjax.runs import migrations
from loopjax.runs.code import model_code_changes, model_record
from loopjax.runs.folder import as_json
from loopjax.runs.saved import with_own_code
from loopjax.storage.formats import Format

FORMAT = Format("loopjax", 1, "an export", key="model_type")


class Native(CheckpointMapping):
    """`config` supplies a user's own cell or block, which a file only names."""

    model_type = "loopjax"
    recomputed = ""

    def __init__(self, config: Any = None) -> None:
        self.config = config

    def fields(self, config: ModelConfig) -> Fields:
        # A kernel chosen for the training machine may not exist where the export is loaded.
        settings = vars(config) | {"attention": "auto"}
        code = {"code": model_record(config)} if config.own_code else {}
        return FORMAT.marked(model=as_json(settings), **code)

    def read(self, fields: Fields) -> ModelConfig:
        FORMAT.checked(fields, "it")
        if not isinstance(settings := fields.get("model"), dict):
            raise UserError("the section 'model' is missing. Export the model again.")
        settings = migrations.exported_model(settings)
        return ModelConfig.of(with_own_code(settings, self.config, "the model"))

    def code_changes(self, fields: Fields, config: ModelConfig) -> dict[str, str]:
        return model_code_changes(fields.get("code", {}), fields["model"], config)

    def copies(self, config: ModelConfig, layout: list[Tensor]) -> dict[str, str]:
        return {}

    def layout(self, config: ModelConfig, parameters: Mapping[str, Any]) -> list[Tensor]:
        return [same(name, name) for name in parameters]
