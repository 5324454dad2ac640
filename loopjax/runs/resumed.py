"""The config of a run that goes on: its saved one, and the keys that are set now."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from loopjax.config.names import load_config, shipped_config
from loopjax.config.origins import Origin, dotted, make_config, origins_of, recipe_of
from loopjax.config.overrides import override, sets
from loopjax.config.run import RunConfig
from loopjax.errors import require
from loopjax.runs.code import code_names, is_code, parts_of
from loopjax.runs.folder import RunFolder, as_json
from loopjax.runs.locations import PATH_KEYS, located


def config_for(folder: RunFolder, source: Any, overrides: Mapping[str, Any]) -> ConfigDict:
    """What `train` is to run in this folder. `source` is a config, or None for the folder's own."""
    has_record = folder.record_file.exists()
    require(
        has_record or source is not None,
        f"{folder.path} holds no run to resume. To start one, name a config such as lm:tiny.",
    )
    # Until there is a checkpoint, a new command replaces the last, which may have been a mistake.
    if source is not None and not (has_record and folder.latest_checkpoint()):
        return load_config(source, overrides)
    record = folder.record()
    saved = dotted(record["config"])
    named = None if source is None else load_config(source)
    config = override(_merged(record, named), _extension(saved, named, folder) | dict(overrides))

    values, origins = dotted(config), origins_of(config)
    for key, value in values.items():
        require(
            not _only_names_code(value),
            f"{folder.path} uses your own code in {key}, which is not saved in the folder. Resume "
            "it with the config that began it: loopjax train FILE.py --workdir RUN. For a branch, "
            "add --config FILE.py.",
        )
    again = [key for key in values if key in saved and as_json(values[key]) == saved[key]]
    roots = folder.roots()
    for key in set(again) & set(PATH_KEYS):
        is_typed = sets(overrides, key) or (named and origins_of(named)[key] >= Origin.LISTED)
        values[key] = located(key, values[key], [Path.cwd(), *roots] if is_typed else roots)
    # What the run already has is no new request, and so is never refused.
    origins |= {key: min(origins[key], Origin.INHERITED) for key in again}
    return make_config(values, origins, recipe_of(config))


def own_values(folder: RunFolder, named: ConfigDict | None) -> dict[str, Any]:
    """What the user's config says, so that the next command can tell whether it was edited."""
    if named is None:
        return folder.record()["named"]
    origins = origins_of(named)
    return as_json({key: x for key, x in dotted(named).items() if origins[key] >= Origin.LISTED})


def keeps_tokenizer(folder: RunFolder, run: RunConfig) -> bool:
    """Whether the run goes on with the tokenizer in its folder. One that is named anew is read."""
    saved = folder.record()["config"]["data"]["tokenizer"]
    return run.data.tokenizer in (saved, located("data.tokenizer", saved, folder.roots()))


def _extension(
    saved: Mapping[str, Any], named: ConfigDict | None, folder: RunFolder
) -> dict[str, Any]:
    """A finished trial that is started again under a longer config goes on to that one's end."""
    if named is None or origins_of(named)["train.steps"] == Origin.DEFAULT:
        return {}
    steps, done = named.train.steps, folder.newest_step()
    is_short = isinstance(steps, int) and done == saved["train.steps"] < steps
    return {"train.steps": steps} if is_short else {}


def _merged(record: Mapping[str, Any], named: ConfigDict | None) -> ConfigDict:
    saved = dotted(record["config"])
    values = dict(saved)
    origins = dict.fromkeys(saved, Origin.RECIPE)
    origins |= dict.fromkeys(record["chosen"], Origin.INHERITED)
    code = [key for key, value in saved.items() if code_names(key, value)]
    if named is None and code and record["recipe"]:
        named = shipped_config(record["recipe"])
    if named is not None:
        now, claims = dotted(named), origins_of(named)
        for key in saved | now:
            claim = claims.get(key, Origin.DEFAULT)
            is_same = key in now and key in saved and as_json(now[key]) == saved[key]
            if is_same or _takes_over(key, claim, record, named):
                values.pop(key, None)
                values |= {key: now[key]} if key in now else {}
                origins[key] = max(claim, origins[key]) if is_same else claim
            elif key in code and code_names(key, now.get(key)):
                values[key] = now[key]
    recipe = record["recipe"] if named is None else recipe_of(named)
    return load_config(make_config(values, origins, recipe))


def _only_names_code(value: Any) -> bool:
    return is_code(value) or any(map(_only_names_code, parts_of(value).values()))


def _takes_over(key: str, claim: Origin, record: Mapping[str, Any], named: ConfigDict) -> bool:
    """Whether the value in the config that is named now replaces the saved one."""
    if claim >= Origin.LISTED:  # A line that was not edited does not undo a later override.
        return record["named"].get(key, ...) != as_json(dotted(named)[key])
    # A recipe may have improved since it began the run, and never undoes what the user chose.
    is_held = sets([*record["chosen"], *record["pinned"]], key)
    if is_held or recipe_of(named) == record["recipe"]:
        return False
    # Another recipe replaces the first, but for the sizes that the data or the source settled.
    follows_source = record["config"]["init"]["source"] and key.startswith(("model.", "train.len"))
    return claim == Origin.RECIPE or not follows_source
