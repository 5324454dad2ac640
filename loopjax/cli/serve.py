"""Answer OpenAI's completion and chat requests over HTTP."""

import argparse

import loopjax
from loopjax.cli import (
    accept_cache_sharing,
    accept_dtypes,
    accept_generation_config,
    accept_mesh,
    accept_model,
    picked,
)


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
        help="any but loopback needs an API key (default: %(default)s)",
    )
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    add("--name", metavar="TEXT", help="the model's name in requests (default: MODEL's last part)")
    add("--batch-size", type=int, metavar="N", help="choices at a time (default: by the memory)")
    add("--max-queue", type=int, default=256, metavar="N", help="how many may wait (default: 256)")
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="tokens in a prompt and its output (default: the model's context, up to 4,096)",
    )
    add("--max-loops", type=int, metavar="N", help="the deepest request (default: as trained)")
    add(
        "--readouts",
        type=lambda text: [] if text == "none" else text.split(","),
        metavar="A,B|none",
        help="those that a request may choose (default: gate and entropy, if the model has them)",
    )
    accept_generation_config(parser)


def run(args: argparse.Namespace) -> None:
    from loopjax.parallel.placement import mesh_with_shape
    from loopjax.pretrained.loading import require_config_read
    from loopjax.serving.server import checked_access, public_name

    checked_access(args.host, args.port, None)
    mesh = args.mesh and mesh_with_shape(args.mesh)
    weights = picked(args, "config", "dtype", "param_dtype", "step", "averaged", "cache_sharing")
    model = loopjax.load(args.model, mesh=mesh, **weights)
    require_config_read(model, args.config)
    name = public_name(args.model) if args.name is None else args.name
    sizes = picked(args, "batch_size", "max_queue", "max_length", "max_loops")
    options = picked(args, "host", "port", "readouts", "generation_config")
    loopjax.serve(model, name=name, **sizes, **options).wait()
