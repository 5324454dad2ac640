"""Stands before every route: it turns strangers away, and gives each error OpenAI's form."""

import logging

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopjax.errors import UserError
from loopjax.serving.access import Access
from loopjax.serving.errors import ApiError, internal_error

log = logging.getLogger("loopjax")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noted_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            self._access.admit(scope["method"], Headers(scope=scope))
            await self._app(scope, receive, noted_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = response_to(error)
            if not has_begun:
                await response(scope, receive, send)


def response_to(error: Exception) -> JSONResponse:
    if isinstance(error, UserError):
        error = ApiError(400, str(error), "invalid_value")
    if not isinstance(error, ApiError):
        log.error("A request failed.", exc_info=error)
        error = internal_error()
    return JSONResponse(error.body, error.status, error.headers)
