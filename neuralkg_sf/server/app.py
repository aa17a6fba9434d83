"""Assembles the ASGI application: the endpoints, their guards, error responses and the page."""

from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from neuralkg_sf.errors import UserError
from neuralkg_sf.server import routes, schemas
from neuralkg_sf.server.access import API_PREFIX, AccessMiddleware, AccessPolicy
from neuralkg_sf.server.decisions import StorageError
from neuralkg_sf.server.service import Service

MAX_BODY_BYTES = 2**20
STATIC_DIRECTORY = Path(__file__).parent / "static"
_MAX_LISTED_ERRORS = 3


def create_app(service: Service, policy: AccessPolicy) -> FastAPI:
    """Return the application that exposes `service` to the requests that `policy` allows."""
    # FastAPI's documentation pages load scripts from a CDN, so only the schema is served.
    app = FastAPI(title="NeuralKG-SF", version="1", docs_url=None, redoc_url=None)
    # This only declares the token in the schema. AccessMiddleware checks it.
    security = [Depends(HTTPBearer(auto_error=False))] if policy.token else []
    for build_router in (
        routes.build_query_router,
        routes.build_list_router,
        routes.build_decision_router,
    ):
        app.include_router(
            build_router(service),
            prefix=API_PREFIX,
            dependencies=security,
            responses={"4XX": {"model": schemas.Error, "description": "The request is refused."}},
        )
    app.frontend("/", directory=STATIC_DIRECTORY, fallback=None)
    app.exception_handler(UserError)(_handle_user_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(AccessMiddleware, policy=policy)
    return app


async def _handle_user_error(_request: Request, error: UserError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 503 if isinstance(error, StorageError) else 422)


async def _handle_validation_error(
    _request: Request, error: RequestValidationError
) -> JSONResponse:
    """Name the invalid fields in one line. Their values may not be encodable as JSON."""
    causes = (
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}."
        for problem in error.errors()[:_MAX_LISTED_ERRORS]
    )
    return JSONResponse({"detail": " ".join(causes)}, 422)
