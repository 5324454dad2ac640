"""Gathers the runs in a study's folder into its results."""

from pathlib import Path

from loopjax.report.results import RETIRED, UNFINISHED, Cost, Results, RunStatus
from loopjax.studies import records
from loopjax.studies.definition import Design, Run
from loopjax.studies.same_inputs import require_same_inputs


def stored(design: Design, folder: Path) -> list[Run]:
    return [
        records.locate(design, folder, condition, seed)
        for condition, seed in records.stored_runs(folder)
        if condition in design.conditions
    ]


def collect(design: Design, folder: Path) -> Results:
    order = {name: index for index, name in enumerate(design.study.conditions)}
    pairs = {*design.asked, *records.stored_runs(folder)}
    rows, statuses, measured = [], [], {}
    for condition, seed in sorted(pairs, key=lambda pair: (order.get(pair[0], len(order)), pair)):
        if condition not in order:
            statuses.append(RunStatus(condition, seed, RETIRED))
            continue
        run = records.locate(design, folder, condition, seed)
        if not (record := records.ended_record(run, design.measured)):
            statuses.append(RunStatus(condition, seed, UNFINISHED))
            continue
        measured[condition, seed] = record.get("measured", {})
        own = [
            {"condition": condition, "seed": seed, **row, "value": float(row["value"])}
            for row in record["rows"]
        ]
        failed = any(row["metric"] == "learned" and not row["value"] for row in own)
        status = "did not learn" if failed and record["status"] == "finished" else record["status"]
        hardware, cause, cost = record["hardware"], record.get("cause", ""), record.get("cost", {})
        earlier = map(int, record.get("earlier", ()))
        shorter = tuple(steps for steps in earlier if steps < record["settings"][records.STEPS])
        curve = tuple((step, loss) for step, loss in record.get("curve", ()))
        statuses.append(
            RunStatus(condition, seed, status, hardware, cause, Cost(**cost), shorter, curve)
        )
        rows += own
    require_same_inputs(stored(design, folder), measured)
    return Results([*rows, *design.search.rows], [*statuses, *design.search.runs], design.config)
