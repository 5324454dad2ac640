"""Serve a model over HTTP, with OpenAI's completion and chat API."""

import argparse
import logging

import loopjax
from loopjax.cli import (
    accept_cache_sharing,
    accept_dtypes,
    accept_generation_config,
    accept_mesh,
    accept_model,
    picked,
)

log = logging.getLogger("loopjax")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The API key, if any, is read from the environment variable LOOPJAX_API_KEY."
    add = parser.add_argument
    accept_model(parser)
    accept_mesh(parser, "one device")
    accept_dtypes(parser)
    accept_cache_sharing(parser)
    add(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="the address to listen on; an API key is needed unless it is a loopback address "
        "(default: %(default)s)",
    )
    add(
        "--port",
        type=int,
        default=8000,
        metavar="N",
        help="the port to listen on, or 0 for any free port (default: 8000)",
    )
    add("--name", metavar="TEXT", help="the model's name in requests (default: MODEL's last part)")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="completions that are generated at once (default: what memory allows)",
    )
    add(
        "--max-queue",
        type=int,
        default=256,
        metavar="N",
        help="completions that may wait in the queue (default: 256)",
    )
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="the most tokens in a prompt and its output together (default: the model's context, "
        "up to 4,096)",
    )
    add(
        "--max-loops",
        type=int,
        metavar="N",
        help="the most loops that a request may ask for (default: as trained)",
    )
    add(
        "--readouts",
        type=lambda text: [] if text == "none" else text.split(","),
        metavar="A,B|none",
        help="the early-exit scores that a request may choose (default: gate and entropy, if the "
        "model has them)",
    )
    accept_generation_config(parser)


def run(args: argparse.Namespace) -> None:
    from loopjax.parallel.placement import mesh_with_shape
    from loopjax.pretrained.loading import require_config_read
    from loopjax.serving.server import checked_access, public_name

    checked_access(args.host, args.port, None)
    mesh = args.mesh and mesh_with_shape(args.mesh)
    weights = picked(args, "config", "dtype", "param_dtype", "step", "averaged", "cache_sharing")
    log.info("Loading and compiling %s. This may take a few minutes.", args.model)
    model = loopjax.load(args.model, mesh=mesh, **weights)
    require_config_read(model, args.config)
    name = public_name(args.model) if args.name is None else args.name
    sizes = picked(args, "batch_size", "max_queue", "max_length", "max_loops")
    options = picked(args, "host", "port", "readouts", "generation_config")
    loopjax.serve(model, name=name, **sizes, **options).wait()
