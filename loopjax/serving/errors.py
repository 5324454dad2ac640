"""An error as a client sees it: a status, and a body in OpenAI's form."""

from typing import Any


class ApiError(Exception):
    """Its message goes to the client, so it names nothing on this machine."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    @property
    def headers(self) -> dict[str, str]:
        known = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return known.get(self.status, {})


def refusal(param: str, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, message, code, param)


def internal_error() -> ApiError:
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def not_finite() -> ApiError:
    message = "The model's logits are not finite for this request. Try fewer loops."
    return ApiError(500, message, "not_finite")
