"""The routes: OpenAI's, and those by which lm-evaluation-harness reads a server's tokenizer."""

import json
import time
from collections.abc import AsyncIterator
from typing import Annotated

import anyio
import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from loopjax.generation.language_model import tokenizer_of
from loopjax.serving.access import Access
from loopjax.serving.bodies import Chat, Completion, Detokenize, Generation, Tokenize
from loopjax.serving.choices import Choice, Speller
from loopjax.serving.errors import ApiError, refusal
from loopjax.serving.guard import Guard, response_to
from loopjax.serving.replies import Json, Reply
from loopjax.serving.served import Served
from loopjax.serving.visits import Places, Visit
from loopjax.serving.worker import Worker


def make_app(served: Served, worker: Worker, access: Access, max_queue: int) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, access=access)
    app.add_exception_handler(HTTPException, _no_such_route)
    tokenizer, places = tokenizer_of(served.model), Places(worker.batch_size + max_queue)
    speller = Speller(tokenizer)
    # Text is tokenized beside the engine, so a refusal never waits for a step or a compilation.
    for_prompts, for_documents = anyio.CapacityLimiter(2), anyio.CapacityLimiter(1)
    card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "loopjax",
        "max_length": served.max_length,
        "loops": min(served.model.loops, served.max_loops),
        "max_loops": served.max_loops,
        "readouts": served.readouts,
    }

    async def visiting(request: fastapi.Request) -> AsyncIterator[Visit]:
        visit = Visit(request, places, worker)
        try:
            yield visit
        finally:  # After the response, also one that is streamed or cut short.
            visit.close()

    async def generate(visit: Visit, body: Generation) -> Response:
        served.require_name(body.model)
        visit.hold(len(body.prompts) * body.n)
        requests = await anyio.to_thread.run_sync(served.requests, body, limiter=for_prompts)
        visit.start(
            [Choice(i, each, body, speller) for i, each in enumerate(requests)], body.stream
        )
        reply = Reply(served.name, body, requests)
        if body.stream:
            events, headers = _events(visit, body, reply), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        return JSONResponse(reply.whole([update async for update in visit.updates()]))

    @app.post("/v1/completions")
    async def complete(visit: Annotated[Visit, fastapi.Depends(visiting)]) -> Response:
        return await generate(visit, await visit.read(Completion))

    @app.post("/v1/chat/completions")
    async def chat(visit: Annotated[Visit, fastapi.Depends(visiting)]) -> Response:
        return await generate(visit, await visit.read(Chat))

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        served.require_name(name)
        return card

    @app.get("/health")
    async def health() -> Json:
        return {"places_taken": places.taken, "unfinished": worker.unfinished}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        end = tokenizer.special_tokens.get(tokenizer.end_of_text)  # type: ignore[arg-type]
        names = tokenizer.config.names
        return {"eos_token": names.get("eos_token", end), "bos_token": names.get("bos_token")}

    @app.post("/tokenize")
    async def tokenize(visit: Annotated[Visit, fastapi.Depends(visiting)]) -> Response:
        body = await visit.read(Tokenize)
        served.require_name(body.model)
        [ids] = await anyio.to_thread.run_sync(
            tokenizer.encode_prompts, [body.prompt], body.add_special_tokens, limiter=for_documents
        )
        return JSONResponse({"tokens": ids.tolist()})

    @app.post("/detokenize")
    async def detokenize(visit: Annotated[Visit, fastapi.Depends(visiting)]) -> Response:
        body, size = await visit.read(Detokenize), served.model.config.vocab_size
        served.require_name(body.model)
        if max(body.tokens, default=0) >= size:
            raise refusal("tokens", f"The vocabulary has ids 0 to {size - 1}.")
        text = await anyio.to_thread.run_sync(
            tokenizer.decode_verbatim, body.tokens, True, limiter=for_documents
        )
        return JSONResponse({"prompt": text})

    return app


async def _events(visit: Visit, body: Generation, reply: Reply) -> AsyncIterator[str]:
    try:
        async for update in visit.updates():
            yield _event(reply.chunk(update))
    except ApiError as error:  # The status has been sent, so clients look for this instead.
        yield _event(error.body)
        return
    if body.stream_options and body.stream_options.include_usage:
        yield _event(reply.usage_chunk())
    yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _no_such_route(request: fastapi.Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
    message = f"{error.detail}. This server has {routes}."
    return response_to(ApiError(error.status_code, message, "unknown_url"))
