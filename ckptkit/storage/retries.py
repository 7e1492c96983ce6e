"""A store's errors as the OSError that each means, and retries for those that may pass."""

import errno
import math
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tenacity

from ckptkit.errors import logger
from ckptkit.storage import parallel

T = TypeVar("T")

_FIRST_CONTACT_SECONDS = 10.0
_CLEAN_UP_SECONDS = 1.0

# By name, since no driver is imported here.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ClientAuthenticationError", "RefreshError"}
_BAD_CERTIFICATE = {"SSLCertVerificationError", "ClientConnectorCertificateError"}
_TIMED_OUT = {"TimeoutError", "ReadTimeoutError", "ConnectTimeoutError", "TimeoutException"}
_CONNECTION_LOST = {
    *("ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # Python, botocore
    *("ClientConnectionError", "ClientPayloadError", "gaierror"),  # aiohttp
    *("ServiceRequestError", "ServiceResponseError", "TransportError", "ChecksumError"),  # Azure, Google
}
_TRANSIENT_CODES = {
    *("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "ConditionalRequestConflict"),
    *("BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"),
}
_ERRNO_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 507: errno.ENOSPC, 501: errno.ENOSYS}
_ERRNO_BY_TYPE = {
    PermissionError: errno.EACCES,
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    NotImplementedError: errno.ENOSYS,
}
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.ETIMEDOUT, errno.ECONNABORTED}


class Retrier:
    """Makes every request to one store, translating its errors and retrying those that may pass."""

    def __init__(self, longest_outage: float, redact: Callable[[str], str]) -> None:
        self.longest_outage = longest_outage
        self._redact = redact
        self._has_answered = False
        self._gave_up_at = -math.inf
        self._failing_since = math.inf

    def seconds_of_outage(self) -> float:
        return max(0.0, time.monotonic() - self._failing_since)

    def call(self, path: str, request: Callable[[], T]) -> T:
        """Make a request that is safe to repeat, until it succeeds or the outage has lasted too long."""
        seconds = self.longest_outage
        if time.monotonic() - self._gave_up_at < _CLEAN_UP_SECONDS:
            seconds = 0  # clearing up after a failure must not wait out the same outage again
        elif not self._has_answered:
            seconds = min(seconds, _FIRST_CONTACT_SECONDS)  # a wrong address, more likely than an outage
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=tenacity.wait_random_exponential(0.05, max=min(10, seconds / 8)),
            stop=tenacity.stop_before_delay(seconds),
            sleep=lambda pause: parallel.wait(threading.Event(), pause),
            before_sleep=_log_retry,
            reraise=True,
        )
        try:
            return retrying(lambda: self.once(path, request))
        except OSError as error:
            if is_transient(error):
                self._gave_up_at = time.monotonic()
            raise

    def once(self, path: str, request: Callable[[], T]) -> T:
        try:
            result = request()
        except MemoryError:
            raise
        except Exception as error:
            number, meaning = _classify(error)
            detail = self._redact(f"{type(error).__name__}: {error}".removesuffix(": "))
            translated = OSError(number, f"{meaning} ({detail})", path)
            self._failing_since = min(self._failing_since, time.monotonic()) if is_transient(translated) else math.inf
        else:
            self._has_answered, self._failing_since = True, math.inf
            return result
        raise translated  # out here, so that it does not carry the driver's error, which may quote a credential


def status_of(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the S3 error code behind a driver's error, as far as it has them."""
    for each in _causes(error):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
        for holder, attribute in ((each, "status_code"), (each, "status"), (each, "code"), (response, "status_code")):
            # Google's gRPC errors have an HTTPStatus.
            if isinstance(status := getattr(holder, attribute, None), int) and 400 <= status < 600:
                return status, None
    return None, None


def _classify(error: Exception) -> tuple[int, str]:
    status, code = status_of(error)
    kinds = {kind.__name__ for each in _causes(error) for kind in type(each).__mro__}
    if code == "NoSuchBucket" or getattr(error, "errno", None) == errno.ENXIO or "ContainerNotFound" in str(error):
        # Not FileNotFoundError, which a script takes for a first run.
        return errno.ENXIO, "The bucket does not exist"
    if code in _TRANSIENT_CODES or status in (408, 429, 500, 502, 503, 504):
        return errno.EBUSY, "The store keeps failing"
    if kinds & _BAD_CERTIFICATE or isinstance(error, ssl.SSLCertVerificationError):
        return errno.EPROTO, "The store's certificate is not trusted"
    if kinds & _TIMED_OUT:
        return errno.ETIMEDOUT, "The store does not answer"
    if kinds & _CONNECTION_LOST:
        return errno.ECONNABORTED, "The store cannot be reached"
    if isinstance(error, TypeError) and "keyword argument" in str(error):
        return errno.EINVAL, "The driver does not know one of the storage options"
    number = _ERRNO_BY_STATUS.get(status or 0)
    if kinds & _NO_CREDENTIALS or str(error).startswith("Forbidden"):  # gcsfs raises a plain OSError
        number = errno.EACCES
    number = number or next((value for kind, value in _ERRNO_BY_TYPE.items() if isinstance(error, kind)), None)
    number = number or (isinstance(error, OSError) and error.errno) or errno.EIO
    return number, {errno.EACCES: "Permission denied", errno.ENOENT: "No such file"}.get(number, "The store refused")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def is_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def _log_retry(state: tenacity.RetryCallState) -> None:
    logger.info("retrying after attempt %d: %s", state.attempt_number, state.outcome and state.outcome.exception())
