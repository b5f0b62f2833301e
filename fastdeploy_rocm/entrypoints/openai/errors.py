"""Failures in OpenAI's shape."""

import logging
import traceback
from typing import Any

from fastdeploy_rocm.validation import FieldError

_log = logging.getLogger("fastdeploy_rocm")
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, FieldError):
            return cls(400, str(error), error.field or None)
        # Without the exception's own text, which may quote a prompt.
        trace = "".join(traceback.format_tb(error.__traceback__))
        _log.error("A request failed with %s at\n%s", type(error).__name__, trace)
        return cls(500, f"the server failed with {type(error).__name__}; its log says where")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
