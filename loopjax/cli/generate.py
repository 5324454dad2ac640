"""Continue a text or answer a chat message, and print the output as it is generated."""

import argparse
import sys

import loopjax
from loopjax.cli import (
    WRITING,
    accept_cache_sharing,
    accept_dtypes,
    accept_mesh,
    accept_model,
    accept_readout,
    accept_schedule,
    accept_writing,
)
from loopjax.errors import require
from loopjax.terminal import printable

USUAL_NEW_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    accept_model(parser)
    accept_mesh(parser, "one device")
    accept_dtypes(parser)
    accept_cache_sharing(parser)
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--chat", action="store_true", help="reply to the prompt, in the model's chat template")
    add("--system", metavar="TEXT", help="the system message of a --chat")
    add("--stop", action="append", metavar="TEXT", help="stop before this text; may be repeated")
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="the most tokens to generate (default: the model's own setting, or else "
        f"{USUAL_NEW_TOKENS} if its context has room)",
    )
    add("--loops", type=int, metavar="N", help="the number of loops (default: as trained)")
    accept_schedule(parser)
    add(
        "--contrast",
        type=float,
        metavar="W",
        help="add W times (the last loop's logits minus the first loop's) to the logits; try 0.3",
    )
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="sample at this temperature (default: greedy decoding)",
    )
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="sample from the likeliest tokens whose probabilities add up to P",
    )
    add("--seed", type=int, metavar="N", help="the seed for sampling (default: 0)")
    accept_writing(parser)
    add(
        "--speculate",
        type=int,
        metavar="N",
        help="decode speculatively: draft tokens with N loops, and verify them with all the loops",
    )
    add(
        "--lookahead",
        type=int,
        metavar="N",
        help="with --speculate, the most tokens in a draft (default: 16)",
    )
    accept_readout(parser)
    add(
        "--show-depth",
        action="store_true",
        help="colour each token by the number of loops that it ran",
    )


def run(args: argparse.Namespace) -> None:
    from loopjax.generation.language_model import language_model
    from loopjax.generation.prompting import prompt_ids
    from loopjax.generation.settings import LENGTHS, settings_for
    from loopjax.generation.thinking import template_arguments
    from loopjax.parallel.placement import mesh_with_shape
    from loopjax.pretrained.loading import require_config_read

    require(args.chat or args.system is None, "--system is a message of a chat. Add --chat.")
    prompt, echo = args.prompt, printable(args.prompt)
    if args.chat:
        roles = {"system": args.system, "user": args.prompt}
        prompt = [{"role": r, "content": text} for r, text in roles.items() if text is not None]
        echo = ""
    mesh = args.mesh and mesh_with_shape(args.mesh)
    names = ("dtype", "param_dtype", "step", "averaged", "cache_sharing")
    weights = {name: getattr(args, name) for name in names}
    model = language_model(loopjax.load(args.model, config=args.config, mesh=mesh, **weights))
    require_config_read(model, args.config)
    count = args.max_new_tokens
    samples = bool(args.temperature or args.top_k or args.top_p)
    fields = settings_for(model, args.generation_config, samples)
    if count is None and fields.keys().isdisjoint(LENGTHS):
        arguments = template_arguments(args.enable_thinking, args.chat_template_args)
        room = model.config.context - len(prompt_ids(model, prompt, arguments))
        count = max(1, min(USUAL_NEW_TOKENS, room))
    printed = 0

    def show(_: int, text: str) -> None:
        nonlocal echo, printed
        print(echo + printable(text[printed:]), end="", flush=True)
        echo, printed = "", max(printed, len(text))

    # What is printed cannot be taken back, and a model may end its thinking a second time.
    streams = not args.show_depth and args.think_end_token is None

    [written] = loopjax.generate(
        model,
        [prompt],
        count,
        loops=args.loops,
        schedule=args.schedule,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        speculate=args.speculate,
        lookahead=args.lookahead,
        on_output=show if streams else None,
        readout=args.readout,
        threshold=args.threshold,
        delay=args.delay,
        policy=args.policy,
        contrast=args.contrast,
        return_depths=True,
        stop=args.stop,
        **{name: getattr(args, name) for name in WRITING},
    )
    if args.show_depth:
        print(f"{echo}{written.coloured()}\n{written.legend()}")
    else:
        show(0, written.output + "\n")
    if (args.readout or args.policy) and written.depths:
        print(f"Mean depth: {written.mean_depth:.2f} of {written.loops} loops.", file=sys.stderr)
