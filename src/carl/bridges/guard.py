"""What stands before our MCP and A2A servers: Host, Origin and the token, ahead of any body."""

from collections.abc import Iterable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse

from carl.bridges import bearer
from carl.handles.secrets.origins import origin_of
from carl.runtime.access.audiences import canonical
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, InputError, Refused

_STATUS = {"wrong_host": 421, "wrong_origin": 403, "too_large": 413}


class Guard:
    def __init__(
        self, family: str, url: str, local: str, project: Path, *, subfolders: bool = False
    ) -> None:
        """`family` begins its errors' codes. `local` is where it listens, and `url` its name."""
        self._family, self._url = family, url
        self._project, self._subfolders = project, subfolders
        self._origins = {origin_of(canonical(each)) for each in (url, local)}

    def check_names(self, request: Request) -> None:
        """A web page can point a name of its own at this machine."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._is_ours(f"{scheme}://{host}" for scheme in ("http", "https")):
            message, hint = "This server doesn't go by that name.", "Its owner can pass --url."
            raise Refused(f"{self._family}.wrong_host", message, hint)
        if origin is not None and not self._is_ours([origin]):
            message = "No other site's page may call this server."
            raise Refused(f"{self._family}.wrong_origin", message)

    def _is_ours(self, urls: Iterable[str]) -> bool:
        try:
            return any(origin_of(canonical(each)) in self._origins for each in urls)
        except InputError:
            return False

    def caller(self, authorization: str | None) -> tuple[Principal, str]:
        """Who it is, and the token with which to call the gate. It may block."""
        who, token = bearer.from_header(authorization, self._url)
        is_within = self._subfolders and who.project and who.project.is_relative_to(self._project)
        # One port may serve one project today, and another tomorrow.
        if not (is_within or who.project == self._project):
            message = "The bearer token is for another project than this server's."
            raise Refused("carl.identity.invalid_target", message, "Issue one in that project.")
        return who, token


def turned_away(error: CarlError) -> JSONResponse:
    if not isinstance(error, InputError | Refused):
        # Our own fault, whose message may name a path, and the caller isn't known yet.
        return JSONResponse({"error": {"code": error.code}}, 503)
    told, status = {"error": error.to_dict()}, _STATUS.get(error.code.rpartition(".")[2])
    if isinstance(error, Refused) and not status:
        return JSONResponse(told, 401, {"WWW-Authenticate": bearer.challenge(error)})
    return JSONResponse(told, status or 400)
